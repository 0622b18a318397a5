#!/bin/bash
# From the top of a checkout, with Rollcast's environment active: sbatch examples/slurm.sbatch
# Rollcast starts Ray on all of the job's nodes, and a worker for each of their CPUs.
#SBATCH --job-name=rollcast
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# With `exec`, the signal a minute before the time limit reaches Rollcast, which writes its summary.
# A requeued job carries on by itself. With --resume, so does one that is submitted again.
exec rollcast run LunarLander-v3 --policy examples/lander.py:Pilot --episodes "${EPISODES:-100000}" \
  --out "${OUT:-runs/lander}" --resume
