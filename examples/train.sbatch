#!/bin/bash
# sbatch examples/train.sbatch train.py [ARG ...]
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2  # one for each GPU, which you ask for with --gpus-per-node
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180    # seconds before the limit: enough for a step and a checkpoint
#SBATCH --requeue
#SBATCH --open-mode=append

# A task that fails tests its GPUs, and names its node in this file if one is bad.
export GUARD_BAD_NODES=$PWD/slurm-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.bad-nodes

# A requeued job keeps its id, and so its run.
srun --wait=60 guard exec --name "$SLURM_JOB_NAME-$SLURM_JOB_ID" -- python "$@"
code=$?

# 143 is the exit after SIGTERM. A job that was cancelled is no longer RUNNING.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
if ((${SLURM_RESTART_COUNT:-0} >= 50)) || [[ $state != *RUNNING* ]]; then
    exit $code
elif [[ -s $GUARD_BAD_NODES ]]; then
    excluded=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %x | cat - "$GUARD_BAD_NODES" | xargs | tr ' ' ,)
    trap '' TERM  # Slurm changes only a job that is back in the queue, and the requeue signals this script
    scontrol requeue "$SLURM_JOB_ID"
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
elif ((code == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
