# A tiny Llama learns to answer questions on Python's standard library: offline, about a minute on two cores.
tokenizer: bytes            # it has no chat template, so `plain` is used and exported

model:
  arch: llama
  config:
    num_hidden_layers: 2
    hidden_size: 96
    intermediate_size: 256
    num_attention_heads: 4
    num_key_value_heads: 4
    max_position_embeddings: 512
    tie_word_embeddings: true

data:
  kind: chat
  train:
    # Written from this Python's docstrings on first use. Try your own: data.train=[my_chats.jsonl]
    - {path: data/stdlib_qa.jsonl, fetch: stdlib-qa}
  val_fraction: 0.05
  seq_len: 512              # whole conversations are packed into rows of this length

train:
  steps: 700
  batch_tokens: 1024

optim: {lr: 2e-3}
schedule: {name: wsd, warmup_steps: 20, min_lr_ratio: 0.1}
eval: {every: 175, tokens: 16384}
checkpoint: {every: 350}

# A model this small learns the form of an answer, and to stop. It learns no facts.
samples:
  prompts:
    - What does math.sqrt do?
    - Describe str.upper.
  max_new_tokens: 160
  temperature: 0.5
