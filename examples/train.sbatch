#!/bin/bash
# sbatch examples/train.sbatch train.py [ARG ...]
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2  # one for each GPU, which you ask for with --gpus-per-node
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180    # seconds before the limit: enough for a step and a checkpoint
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so its run.
srun --wait=60 guard exec --name "$SLURM_JOB_NAME-$SLURM_JOB_ID" -- python "$@"
code=$?

# 143 is the exit after SIGTERM. A job that was cancelled is no longer RUNNING.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
if ((code == 143 && ${SLURM_RESTART_COUNT:-0} < 50)) && [[ $state == *RUNNING* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
