#!/usr/bin/env bash
# sbatch scripts/train.sbatch RECIPE [key=value ...], with .venv active and save_folder on a disk that all nodes see.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

export LOCAL_WORLD_SIZE=${SLURM_GPUS_ON_NODE:-1}
export WORLD_SIZE=$((SLURM_JOB_NUM_NODES * LOCAL_WORLD_SIZE))
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

# USR1 comes before the time limit, and TERM on pre-emption. srun passes USR1 on, but would turn TERM into a kill.
warned='' step=''
trap 'warned=1; kill -USR1 $step' USR1 TERM
# With --wait, a node that fails early does not leave the others idle.
srun --wait=180 bash -c 'NODE_RANK=$SLURM_NODEID exec bert-recipes train "$@"' - "$1" grace_period=2m "${@:2}" &
step=$!
while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done

# 138 and 143 are stops by those signals. After scancel, or once Slurm has requeued it, the job is no longer RUNNING.
if [[ $status != 0 && ($warned || $status == 138 || $status == 143) ]]; then
    if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
