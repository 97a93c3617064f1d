#!/bin/bash
# Run slurm.sh under a real Slurm of two nodes on this machine, through a time limit and a requeue:
#
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
#   scripts/launch/try_slurm.sh        # as root, with jaxlm on the PATH; it takes a few minutes
#
# It all happens in namespaces of its own, so it has no network but loopback, and no daemon outlives it.
# Each node has one make-believe GPU, and JAX computes on the CPU.
set -euo pipefail

if [ $$ -ne 1 ]; then
    exec unshare --net --pid --mount-proc --kill-child bash "$0"
fi
trap "exit 1" INT TERM # the first process of a namespace would ignore them
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo takes IPv4 to be off

launch=$(realpath "$(dirname "$0")/slurm.sh")
work=$(mktemp -d)
cd "$work"
chmod 755 . # munge insists
echo "The logs are in $work."

export SLURM_CONF=$work/slurm.conf JAX_PLATFORMS=cpu
cat >slurm.conf <<END
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmctldPidFile=$work/slurmctld.pid
SlurmdSpoolDir=$work/spool-%n
SlurmdPidFile=$work/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
END
echo "Name=gpu File=/dev/null" >gres.conf
echo "CgroupPlugin=cgroup/v1" >cgroup.conf # the other would ask systemd for a scope

cat >slowly.py <<END
import os, time, jaxlm

class Slowly(jaxlm.Tracker):
    def log(self, line):
        """The first start lasts until Slurm stops it."""
        if "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(2)
END
cat >tiny.toml <<END
corpus.files = "sample"
tokenizer.name = "bytes"
model = {context = 32, layers = 1, width = 16, heads = 2}
mesh.fsdp = 2
train = {steps = 100, batch_size = 2, log_every = 1, trackers = ["slowly:Slowly"]}
END

mungekey --create --keyfile=munge.key
munged --foreground --key-file=munge.key --socket="$work/munge.socket" --pid-file=munge.pid \
    --seed-file=munge.seed 2>munged.log &
until [ -S munge.socket ]; do
    kill -0 $!
    sleep 0.2
done
slurmctld -D 2>slurmctld.log &
for node in node1 node2; do
    slurmd -D -N $node 2>$node.log &
done

fail() {
    tail -n 30 ./*.log
    echo "Failed: $1" >&2
    exit 1
}

await() {
    for _ in $(seq 300); do
        if eval "$1" >/dev/null 2>&1; then return; fi
        if scontrol show job 2>/dev/null | grep -q JobState=FAILED; then break; fi
        sleep 2
    done
    fail "$1"
}

await '[ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]'
job=$(sbatch --parsable --nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --output=job.log \
    "$launch" tiny.toml --trust-code --out run)
await 'grep "\"step\": 2," run/metrics.jsonl'
scontrol show step "$job.0" | grep -q " CPUs=16 " || fail "each task has 8 CPUs"
# Slurm now finds that three minutes are left, and sends the signal that slurm.sh asked for.
scontrol update JobId="$job" TimeLimit=$(($(squeue --noheader --jobs="$job" --format=%M | cut -d: -f1) + 3))
await 'scontrol show job "$job" | grep JobState=COMPLETED'

step=$(sed -n 's/^Stopped at step \([0-9]*\), which is saved.*/\1/p' job.log)
grep -q "^Resuming .* at step $step\.$" job.log || fail "the job saved its step, and resumed there"
grep -q '"hosts": 2' run/result.json || fail "the run had two hosts"
echo "Passed: under $(sinfo --version), two nodes stopped at step $step, were requeued and finished."
