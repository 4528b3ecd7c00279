# GPT-2 124M on 10B tokens of FineWeb-Edu: build-nanogpt's reference run. Not yet run at full size.
tokenizer: gpt2
model:
  arch: gpt2
  config: {n_layer: 12, n_head: 12, n_embd: 768, n_positions: 1024}
data:
  # Shards that are already there are used, build-nanogpt's too. Otherwise they are prepared first: 20 GB.
  train: [{path: edu_fineweb10B, fetch: fineweb-edu}]
  seq_len: 1024
train: {steps: 19073, batch_tokens: 524288}
optim: {lr: 6e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0}
schedule: {name: cosine, warmup_steps: 715, min_lr_ratio: 0.1}
# OpenAI's checkpoint has a validation loss of 3.2924 here, and a HellaSwag acc_norm of 0.2955.
eval: {every: 250, tokens: 10485760, hellaswag: true, hellaswag_convention: nanogpt}
samples: {prompts: ["Hello, I'm a language model,"], max_new_tokens: 32}
checkpoint: {every: 1000, keep: 2}
