#!/bin/bash
# One process for each GPU of a Slurm job. Activate the environment, then give the arguments of `jaxlm run`:
#
#   sbatch --nodes=2 scripts/launch/slurm.sh gpt2-124m train.micro_batch_size=512 --out /shared/runs/gpt2
#
# Three minutes before the time limit the run saves its step, and the job goes back in the queue to resume.
#
#SBATCH --job-name=jaxlm
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# JAX would take the first node's name for its address, though Slurm's names need not be the network's.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=${JAX_COORDINATOR_PORT:-$((61440 + SLURM_JOB_ID % 4096))}

# Some releases of Slurm do not hand --cpus-per-task on from sbatch to srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" jaxlm run "$@" --cluster slurm --coordinator "${address:-$first}:$port"
status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
