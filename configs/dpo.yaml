# DPO: go on from the adapter of the recipe qlora, with pairs of a right and a wrong answer.
extends: qlora

data:
  kind: preference
  train:
    # Made on first use. Try your own: data.train=[my_pairs.jsonl]
    - {path: data/stdlib_pairs.jsonl, fetch: stdlib-pairs}

tuning: {adapter: runs/qlora}   # the reference is the base model with this adapter
objective: {name: dpo, beta: 0.1, sft_weight: 0.2}
optim: {lr: 5e-5}
