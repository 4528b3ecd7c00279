# Instruction-tune SmolLM2-135M, a pretrained Llama.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M

data:
  kind: chat
  train:
    # Questions on Python's standard library, made on first use. Try your own: data.train=[my_chats.jsonl]
    - {path: data/stdlib_qa.jsonl, fetch: stdlib-qa}
  val_fraction: 0.05
  seq_len: 1024
  # The tokenizer has no chat template, so `plain` is used and exported. It ends a reply with the end-of-text
  # token, which the base model already knows. `chatml` fits this tokenizer too, but takes longer to learn.
  chat: {template: null}

train:
  epochs: 2
  batch_tokens: 4096

optim: {lr: 1e-4, weight_decay: 0}
schedule: {name: cosine, warmup_steps: 4, min_lr_ratio: 0.1}
tuning: {method: full}      # or lora, with a rate of about 1e-3
eval: {every: 20, tokens: 65536}
checkpoint: {every: 200, every_epoch: true}

samples:
  prompts:
    - What does math.sqrt do?
    - Describe str.upper.
  greedy: true
