# DDP on eight GPUs, in bf16. With parallel.pipeline_stages, pipelines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_port: 0  # any free port
mixed_precision: bf16
use_cpu: false
