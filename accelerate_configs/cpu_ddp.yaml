# DDP on two CPU processes. With parallel.pipeline_stages=2, a pipeline.
# MULTI_CPU would need MPI. MULTI_GPU starts the processes, and use_cpu keeps them on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'
use_cpu: true
