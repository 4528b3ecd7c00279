# DPO, offline, on the model of instruct-quickstart, which must run first.
extends: dpo

model: {pretrained: runs/instruct-quickstart}
data: {chat: {template: null}}
train: {steps: 100, batch_tokens: 1024}
tuning: null                # all of this small model trains
optim: {lr: 1e-4}
eval: {every: 50}
samples: {max_new_tokens: 160, greedy: false, temperature: 0.5}
