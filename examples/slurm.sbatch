#!/bin/bash
# Usage: sbatch examples/slurm.sbatch train.py ARGS
# The script should call engine.load(folder, missing_ok=True), with a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --requeue
# Five minutes before the limit, SIGTERM makes the job save at its next step and exit.
#SBATCH --signal=TERM@300

set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# One launcher a node; each starts a rank for each of its GPUs.
srun --cpu-bind=none shoal run \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --rendezvous "${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))" \
    --max-restarts 3 \
    "$@"
