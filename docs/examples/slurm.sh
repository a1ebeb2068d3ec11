#!/bin/bash
# One sharded run on several machines. Submit it from nanorl's folder, with train.py's flags:
#
#   sbatch --nodes 4 docs/examples/slurm.sh --model MODEL --data rows.jsonl
#
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --signal TERM@900

# The signal comes 15 minutes before the time limit, and the run then saves. A job that is requeued has the same
# number, and so resumes.
HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$HOST:${PORT:-29400}" --max-restarts 3 --shutdown-timeout 900 \
    train.py --shard --out "runs/$SLURM_JOB_ID" "$@"
