# Instruction-tune a 7B Llama on Open-Llama's seven English and Chinese sets: ZeRO and bf16, for eight GPUs.
# Not yet run at full size.
#
#   python dataset/instructions.py
#   accelerate launch --config_file accelerate_configs/8gpu_zero2.yaml \
#       train/instruction_tuning.py open-llama-7b-instruct
model:
  # Or your own model's folder. Most of the data is Chinese, so a vocabulary that covers it saves many tokens.
  pretrained: openlm-research/open_llama_7b_v2

data:
  kind: chat
  # With no weights, an epoch holds every example once. Each set has a validation loss under its name.
  train:
    - {name: self_instruct, path: "data/instruction_data/part-self_instruct-*.jsonl.zst"}
    - {name: belle_1M, path: "data/instruction_data/part-belle_1M-*.jsonl.zst"}
    - {name: belle_0.5M, path: "data/instruction_data/part-belle_0.5M-*.jsonl.zst"}
    - {name: belle_school_math_0.25M, path: "data/instruction_data/part-belle_school_math_0.25M-*.jsonl.zst"}
    - {name: belle_multiturn_chat_0.8M, path: "data/instruction_data/part-belle_multiturn_chat_0.8M-*.jsonl.zst"}
    - {name: instruct_to_code, path: "data/instruction_data/part-instruct_to_code-*.jsonl.zst"}
    - {name: sharegpt_90K, path: "data/instruction_data/part-sharegpt_90K-*.jsonl.zst"}
  val_fraction: 0.002
  seq_len: 2048
  chat:
    skip_malformed: true    # these sets are scraped or generated; what is skipped is counted

train:
  epochs: 1
  batch_tokens: 262144      # 128 rows
  precision: bf16
  activation_checkpointing: true

optim: {lr: 2e-5, weight_decay: 0}
schedule: {name: cosine, warmup_steps: 100, min_lr_ratio: 0.1}
eval: {every: 250, tokens: 1048576}
checkpoint: {every: 500, keep: 2}

samples:
  prompts:
    - Write a Python function that reverses a string.
    - 用三句话介绍一下长城。
  max_new_tokens: 128
