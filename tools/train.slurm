#!/bin/bash
# sbatch tools/train.slurm configs/nbt_R101.yaml [KEY VALUE ...], from the repository's root.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=24
#SBATCH --time=48:00:00
#SBATCH --requeue

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# --resume starts a new run too, so a job that is requeued or submitted again goes on.
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29400" \
    tools/train_net.py --resume --config-file "$@"
