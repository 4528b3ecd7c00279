# QLoRA: teach the base model SmolLM2-135M to answer in ChatML, with its matrices held in 4 bits.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M

data:
  kind: chat
  train:
    # Questions on Python's standard library, made on first use. Try your own: data.train=[my_chats.jsonl]
    - {path: data/stdlib_qa.jsonl, fetch: stdlib-qa}
  val_fraction: 0.05
  seq_len: 512
  chat: {template: chatml}  # new to the base model, so the rows of its special tokens train too

train:
  epochs: 1
  batch_tokens: 2048

tuning: {method: lora, quantize: nf4}
optim: {lr: 1e-3, weight_decay: 0}
schedule: {name: cosine, warmup_ratio: 0.05, min_lr_ratio: 0.1}
eval: {every: 20, tokens: 16384}
checkpoint: {every: 100}

samples:
  prompts: ["What does math.sqrt do?"]
  greedy: true
