#!/usr/bin/env bash
# Trains on 4 hosts of 8 GPUs, saves before the time limit and then queues itself again.
# It has not run on a real cluster. See docs/clusters.md.
#
#   sbatch examples/clusters/slurm.sbatch recipe.yaml --tp 8 --pp 2 --out /shared/runs/first
#
#SBATCH --job-name=mtnlg
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Without it, a host that starts later cannot join.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840  # Time to save. torch 2.11 ignores it, and allows 30 s.

srun --cpu-bind=none torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 10 \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:29400" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m mtnlg_train "$@" &
training=$!

# torchrun does not pass on the workers' exit status, so record here that time ran out.
out_of_time=
trap 'out_of_time=yes; kill -USR1 "$training"' USR1
wait "$training"
status=$?
if [ -n "$out_of_time" ]; then
    wait "$training"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
