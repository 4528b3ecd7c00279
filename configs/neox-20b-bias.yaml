# Fine-tune only the biases of GPT-NeoX-20B on Tiny Shakespeare, over a pipeline. Not yet run at full size.
# Start it with the 8gpu layout, which gives two pipelines of four stages, or with --num_processes 4 for one.
model: {pretrained: EleutherAI/gpt-neox-20b}
tuning: {method: bias}  # the frozen weights are held in the layout's half precision
parallel: {pipeline_stages: 4, pipeline_chunks: 8}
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
