# QLoRA, offline: the model of instruct-quickstart, which must run first, learns a template with new tokens.
extends: qlora

model:
  pretrained: runs/instruct-quickstart
  add_tokens: ["<|im_start|>", "<|im_end|>"]

train: {steps: 100, batch_tokens: 1024}
optim: {lr: 3e-3}
eval: {every: 50}
samples: {max_new_tokens: 160, greedy: false, temperature: 0.5}
