# DDP on two machines of eight GPUs, in bf16. Each runs its own launcher.
# Give each its --machine_rank, and all the first one's address as --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
use_cpu: false
