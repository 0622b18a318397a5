#!/bin/bash
# One run on one SLURM node. From the top of a checkout, with Rollcast's environment active: sbatch examples/slurm.sbatch
# It was never submitted to SLURM. Rollcast starts an actor for each of the job's CPUs.
#SBATCH --job-name=rollcast
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# With `exec`, the signal a minute before the time limit reaches Rollcast, which writes its summary.
# With --resume, a job that is requeued or submitted again continues the run.
exec rollcast run LunarLander-v3 --policy examples/lander.py:Pilot --episodes "${EPISODES:-100000}" \
  --out "${OUT:-runs/lander}" --resume
