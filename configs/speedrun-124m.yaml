# speedrun-char's method and NorMuon at GPT-2's size, aimed at GPT-2's 3.29 on 1.5B tokens of FineWeb-Edu.
# Not yet run at full size: its rates are a starting point, carried over from small runs.
tokenizer: gpt2
model:
  arch: lfm2
  # The blocks and the head hold 124M parameters, as GPT-2's do. The embedding is untied, and adds 39M.
  config:
    num_hidden_layers: 12
    full_attn_idxs: [2, 5, 8, 11]  # the other blocks have a convolution
    hidden_size: 768
    intermediate_size: 2048
    block_auto_adjust_ff_dim: false
    num_attention_heads: 12
    num_key_value_heads: 12
    max_position_embeddings: 1024
    rope_theta: 10000
    tie_word_embeddings: false
  init: {embedding_std: 1, matrix_std: 0.02}
data:
  train: [{path: edu_fineweb10B, fetch: fineweb-edu}]
  seq_len: 1024
train: {steps: 2861, batch_tokens: 524288}
optim:
  name: muon
  lr: 0.01  # AdamW's, for the norms and the convolutions
  betas: [0.8, 0.95]
  weight_decay: 0
  groups: [{match: embed_tokens, lr: 0.3}, {match: lm_head, lr: 0.003}]
  muon: {lr: 0.02, momentum: 0.95, weight_decay: 0.025, normuon_beta2: 0.95}
schedule: {name: wsd, decay_fraction: 0.75}
eval: {every: 250, tokens: 10485760, hellaswag: true, hellaswag_convention: nanogpt}
samples: {prompts: ["Hello, I'm a language model,"], max_new_tokens: 32}
checkpoint: {every: 500, keep: 2}
