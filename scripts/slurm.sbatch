#!/bin/bash
# Train on several machines under Slurm, and requeue until the run has finished.
#
#     RUN_DIR=runs/gpt2 sbatch scripts/slurm.sbatch gpt2-124m [key=value ...]
#
# RUN_DIR and MINUTES take the place of the recipe's run_dir and train.stop_after_minutes.
#
#SBATCH --job-name=samestep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, every launcher gets SIGTERM and passes it on. The run saves and stops.
#SBATCH --signal=TERM@600

RUN_DIR=${RUN_DIR:-runs/$SLURM_JOB_NAME}  # on storage that all the machines share
LAYOUT=${LAYOUT:-accelerate_configs/multinode.yaml}
PROCESSES=$((SLURM_NNODES * ${SLURM_GPUS_ON_NODE:-8}))
MAIN=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# After a signal, a launcher waits this many seconds for the save, instead of 30. torch 2.11 ignores
# that, so the run also stops by itself a little before the signal. Keep MINUTES in step with --time.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
MINUTES=${MINUTES:-225}
# Preemption signals this script too, which must outlive the run to requeue it.
trap : TERM

record_time() { stat -c %y "$RUN_DIR/run.json" 2>/dev/null; }
BEFORE=$(record_time)

# Each machine expands SLURM_NODEID itself.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$LAYOUT" --num_machines "$SLURM_NNODES" --num_processes "$PROCESSES" \
    --main_process_ip "$MAIN" --main_process_port "${PORT:-29500}" --deepspeed_multinode_launcher standard \
    -m samestep train "$@" run_dir="$RUN_DIR" train.stop_after_minutes="$MINUTES"
STATUS=$?

# The launcher's exit status does not tell a stop from a failure, but run.json does, if this job wrote it.
# scancel stops the run with SIGTERM too, but a cancelled job is no longer RUNNING.
if [[ $(record_time) != "$BEFORE" ]] &&
    grep -Eq '"stopped_by": "(SIG|train.stop_after_minutes|the launcher)' "$RUN_DIR/run.json" &&
    scontrol show job "$SLURM_JOB_ID" | grep -q JobState=RUNNING; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$STATUS"
fi
