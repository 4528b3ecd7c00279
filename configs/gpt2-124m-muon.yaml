# gpt2-124m with Muon. Not yet run at full size: its rates are a starting point, carried over from small runs.
tokenizer: gpt2
model:
  arch: gpt2
  config: {n_layer: 12, n_head: 12, n_embd: 768, n_positions: 1024}
  init: {zero_output_projections: true}
data:
  train: [{path: edu_fineweb10B, fetch: fineweb-edu}]
  seq_len: 1024
train: {steps: 19073, batch_tokens: 524288}
optim:
  name: muon
  lr: 3e-3  # AdamW's, for the embeddings, norms and biases
  muon: {lr: 0.01, momentum: 0.95, weight_decay: 0.02}
schedule: {name: wsd, warmup_steps: 200, decay_fraction: 0.6}
eval: {every: 250, tokens: 10485760, hellaswag: true, hellaswag_convention: nanogpt}
samples: {prompts: ["Hello, I'm a language model,"], max_new_tokens: 32}
checkpoint: {every: 1000, keep: 2}
