# DeepSpeed ZeRO-3 on two CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'
use_cpu: true
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none  # cpu keeps the optimizer's state in host memory
