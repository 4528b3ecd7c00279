# Distillation, offline: one layer learns from the model of instruct-quickstart, which must run first.
extends: instruct-quickstart

model:
  config: {num_hidden_layers: 1}

train: {steps: 200}
objective: {name: distill, teacher: runs/instruct-quickstart}
eval: {every: 100}
