#!/usr/bin/env bash
# Runs one command on the GPUs of several machines. Each needs crynux-launch on its PATH, set up
# for you, and the same home folder. sbatch's own options outrank the lines below:
#   sbatch --nodes 4 deploy/slurm.sbatch bench scaling --model Qwen/Qwen3-32B
#SBATCH --job-name=crynux-launch
#SBATCH --nodes=2
# One launcher a machine starts a rank for each of its cards.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch slurm.sbatch serve|run|bench|exec [OPTION]..." >&2
    exit 2
fi

# A new secret for each job, in a file that only you can read.
CRYNUX_LAUNCH_SECRET_FILE=$(mktemp "$HOME/.crynux-launch-secret.XXXXXX")
trap 'rm -f "$CRYNUX_LAUNCH_SECRET_FILE"' EXIT
head --bytes 32 /dev/urandom | base64 >"$CRYNUX_LAUNCH_SECRET_FILE"
# srun names the first machine. The port follows the job, since two jobs may share that machine.
: "${CRYNUX_LAUNCH_RENDEZVOUS:=:$((20000 + SLURM_JOB_ID % 9000))}"
export CRYNUX_LAUNCH_SECRET_FILE CRYNUX_LAUNCH_RENDEZVOUS

# Slurm starts no launcher again, so the group would wait for a lost one in vain.
srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" crynux-launch "$@"
