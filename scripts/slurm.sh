#!/usr/bin/env bash
# One torchrun per node. From the checkout, with its environment active:
#
#   sbatch --nodes 8 scripts/slurm.sh --config 90b_full data.path=FILE output_dir=SHARED_FOLDER
#
# A failed worker restarts all of them from the last checkpoint, up to three times. Ten minutes
# before the time limit the run saves and exits, and the same command resumes it.
#
# Ranks coordinate over gloo, beside NCCL. If host names resolve to a loopback address, export
# GLOO_SOCKET_IFNAME with the name of the cluster's network interface.
#SBATCH --job-name=tiletune
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    recipes/finetune.py "$@"
