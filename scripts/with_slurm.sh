#!/usr/bin/env bash
# Starts a Slurm cluster of one node, runs a command beside it, and stops the cluster.
#
#     scripts/with_slurm.sh isoflop launch slurm --wait --gin_file=...
#
# It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The cluster and the command
# get namespaces of their own: their only network is loopback, and no process outlives the script.
set -euo pipefail
PATH=$PATH:/usr/sbin

if [ $# -eq 0 ]; then
  echo "usage: $0 COMMAND [ARGUMENT ...]" >&2
  exit 2
fi
if [ $$ -ne 1 ]; then
  for program in slurmctld slurmd sbatch munged ip; do
    if ! command -v $program >/dev/null; then
      echo "$program is missing: apt-get install slurmctld slurmd slurm-client munge iproute2" >&2
      exit 2
    fi
  done
  as_root=()
  [ "$(id -u)" -eq 0 ] || as_root=(--map-root-user)
  exec unshare "${as_root[@]}" --net --uts --pid --mount-proc --kill-child bash "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, glibc finds no addresses for Slurm.

# The daemons write until they die, so their files go with the namespace and are never removed.
state=/var/spool
mount -t tmpfs -o mode=755 slurm $state
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=isoflop
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
END

mkdir "$state/controller" "$state/node"
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munged.pid" --log-file="$state/munged.log" --seed-file="$state/munged.seed" \
  2>/dev/null
slurmctld
slurmd

for _ in $(seq 100); do
  if [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 0.3
done
echo "Slurm did not start." >&2
tail "$state"/*.log >&2
exit 1
