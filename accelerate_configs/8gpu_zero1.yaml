# DeepSpeed ZeRO-1 on eight GPUs, in bf16: shards the optimizer's state.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
main_process_port: 0  # any free port
mixed_precision: bf16
use_cpu: false
deepspeed_config:
  zero_stage: 1
  offload_optimizer_device: none  # cpu keeps the optimizer's state in host memory
