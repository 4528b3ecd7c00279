# FSDP2 on eight GPUs, in bf16: shards the optimizer's state, the gradients and the weights.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
main_process_port: 0  # any free port
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
