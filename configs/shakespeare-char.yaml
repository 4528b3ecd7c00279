# nanoGPT's CPU model on Tiny Shakespeare's characters, trained with Muon.
# With train.steps=400 it reaches the loss that nanoGPT has after 2,000.
tokenizer: chars
model:
  arch: gpt2
  config: {n_layer: 4, n_head: 4, n_embd: 128, n_positions: 64, activation_function: gelu}
  init: {embedding_std: 0.12, matrix_std: 0.05, zero_output_projections: true}
data:
  train: [{path: data/tinyshakespeare.txt, fetch: tiny-shakespeare}]  # downloaded on first use
  val_fraction: 0.1
  seq_len: 64
train: {steps: 2000, batch_tokens: 768}
optim:
  name: muon
  lr: 0.02  # AdamW's, for the embeddings, norms and biases
  betas: [0.8, 0.95]
  weight_decay: 0
  muon: {lr: 0.027, momentum: 0.85, weight_decay: 0.055, iterations: 3}
schedule: {name: wsd, decay_fraction: 0.75}
eval: {every: 500, tokens: 131072}  # the whole validation split
samples: {prompts: ["ROMEO:"], every: 0, max_new_tokens: 200, temperature: 0.8}
