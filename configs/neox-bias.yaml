# Fine-tune only the biases of Pythia-70M, a GPT-NeoX, on Tiny Shakespeare.
# For a pipeline, add parallel.pipeline_stages=2 under a DDP layout.
model: {pretrained: EleutherAI/pythia-70m}
tuning: {method: bias}
data:
  train: [{path: data/tinyshakespeare.txt, fetch: tiny-shakespeare}]
  val_fraction: 0.05
  seq_len: 128
train: {epochs: 2, batch_tokens: 8192}  # 64 rows
optim: {lr: 3e-4}
schedule: {name: constant}
eval: {every: 20, tokens: 16384}
samples: {prompts: ["ROMEO:"], temperature: 0.8}
checkpoint: {every: 0, every_epoch: true}
