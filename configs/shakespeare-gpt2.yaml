# A small GPT-2 on Tiny Shakespeare, with GPT-2's own tokenizer.
tokenizer: gpt2
model:
  arch: gpt2
  config: {n_layer: 4, n_head: 4, n_embd: 128, n_positions: 128}
data:
  train: [{path: data/tinyshakespeare.txt, fetch: tiny-shakespeare}]  # downloaded on first use
  val_fraction: 0.1
  seq_len: 128
train: {steps: 600, batch_tokens: 2048}
optim: {lr: 2e-3}
schedule: {name: cosine, warmup_steps: 30, min_lr_ratio: 0.1}
eval: {every: 100, tokens: 16384}
samples: {prompts: ["ROMEO:"], temperature: 0.8}
checkpoint: {every: 200}
