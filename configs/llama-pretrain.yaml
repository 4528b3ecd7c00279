# A small Llama from scratch, with tied embeddings, on Tiny Shakespeare. Scale its sizes and data up from here.
# For a vocabulary of your own corpus, run `samestep train-tokenizer` and name the .model file that it writes.
tokenizer: gpt2
model:
  arch: llama
  config:
    num_hidden_layers: 6
    hidden_size: 256
    intermediate_size: 704
    num_attention_heads: 8
    num_key_value_heads: 4
    max_position_embeddings: 256
    tie_word_embeddings: true
    initializer_range: 0.02
data:
  train: [{path: data/tinyshakespeare.txt, fetch: tiny-shakespeare}]
  val_fraction: 0.1
  seq_len: 256
train: {epochs: 4, batch_tokens: 4096}
optim: {lr: 1e-3}
schedule: {name: cosine, warmup_steps: 20, min_lr_ratio: 0.1}
eval: {every: 50, tokens: 32768}
samples: {prompts: ["ROMEO:"], temperature: 0.8}
checkpoint: {every: 100}
