# Passes the loss of nanoGPT's CPU recipe on Tiny Shakespeare's characters, 1.898, on a tenth of its tokens.
tokenizer: chars
model:
  arch: lfm2  # its short convolutions learn spelling sooner than attention does, and cost less
  config:
    num_hidden_layers: 3
    full_attn_idxs: [2]  # the other blocks have a convolution
    hidden_size: 128
    intermediate_size: 256
    block_auto_adjust_ff_dim: false
    num_attention_heads: 4
    num_key_value_heads: 4
    max_position_embeddings: 64
    rope_theta: 200
    tie_word_embeddings: false
  init: {embedding_std: 1, matrix_std: 0.05}
data:
  train: [{path: data/tinyshakespeare.txt, fetch: tiny-shakespeare}]  # downloaded on first use
  val_fraction: 0.1
  seq_len: 64
train: {steps: 200, batch_tokens: 768}
optim:
  name: muon
  lr: 0.02  # AdamW's, for the norms and the convolutions
  betas: [0.8, 0.95]
  weight_decay: 0
  groups: [{match: embed_tokens, lr: 0.1}, {match: lm_head, lr: 0.01}]
  muon: {lr: 0.027, momentum: 0.85, weight_decay: 0.055, iterations: 3}
schedule: {name: wsd, decay_fraction: 0.75}
eval: {every: 0, tokens: 131072}  # the whole validation split
samples: {prompts: ["ROMEO:"], every: 0, max_new_tokens: 200, temperature: 0.8}
