# Distillation: a Llama of 4 layers learns from SmolLM2-135M-Instruct's distribution over each token.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct   # the teacher's, with its chat template

model:
  arch: llama
  config:
    num_hidden_layers: 4
    hidden_size: 256
    intermediate_size: 704
    num_attention_heads: 4
    tie_word_embeddings: true

data:
  kind: chat
  train:
    - {path: data/stdlib_qa.jsonl, fetch: stdlib-qa}
  val_fraction: 0.05
  seq_len: 512

train:
  epochs: 3
  batch_tokens: 2048

objective: {name: distill, teacher: HuggingFaceTB/SmolLM2-135M-Instruct, sft_weight: 0.5}
optim: {lr: 2e-3}
schedule: {name: wsd, warmup_ratio: 0.05, min_lr_ratio: 0.1}
eval: {every: 50, tokens: 16384}
checkpoint: {every: 100}
