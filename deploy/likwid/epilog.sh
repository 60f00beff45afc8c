#!/bin/sh
# For Slurm's Epilog, which runs as root. It gives LIKWID's lock file back to the user that
# racktel runs as, if the job that has ended held it.
lock=${LIKWID_LOCK:-/var/run/likwid.lock}
collector=${RACKTEL_USER:-racktel}

if [ "$(stat -c %u "$lock" 2>/dev/null)" = "${SLURM_JOB_UID:-none}" ]; then
    chown -h "$collector" "$lock"
fi
exit 0 # a failing epilog would drain the node
