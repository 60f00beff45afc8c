#!/bin/sh
# For Slurm's Prolog, which runs as root. A job that is submitted with `--constraint=hwperf` gets
# LIKWID's lock file, and racktel leaves the counters alone until the epilog takes it back.
# Give that feature only to jobs that have the node to themselves.
lock=${LIKWID_LOCK:-/var/run/likwid.lock}

if printf '%s\n' "${SLURM_JOB_CONSTRAINTS:-}" | grep -qw hwperf; then
    touch "$lock" && chown -h "$SLURM_JOB_UID" "$lock"
fi
exit 0 # a failing prolog would drain the node
