#!/bin/sh
# Slurm's HealthCheckProgram: reports a faulty node, and drains it once the site allows that.
# Its settings are in the file below:
#   RACKTEL_JOBS_URL      the cluster tier's portal; without it this does nothing
#   RACKTEL_DRAIN=true    drain, instead of only saying so
#   RACKTEL_DRAIN_LIMIT   the most nodes of the cluster that it has drained at a time; default 5
#   RACKTEL_DRAIN_SLOW    true drains slow nodes too
#   RACKTEL_HEALTH_LOG    a file for its reports, instead of syslog
PATH=/usr/local/bin:/usr/bin:/bin
export PATH
(
    set -a
    settings=${RACKTEL_HOOK_SETTINGS:-/etc/racktel/hooks.env}
    [ -r "$settings" ] && . "$settings"
    [ -n "$RACKTEL_JOBS_URL" ] || exit
    # Slurm kills the program after a minute.
    said=$(timeout -s KILL 55 "${RACKTEL:-racktel}" jobs check-node --quiet --url "$RACKTEL_JOBS_URL" 2>&1)
    if [ -n "$said" ] && [ -n "$RACKTEL_HEALTH_LOG" ]; then
        printf '%s %s\n' "$(date -u +%FT%TZ)" "$said" >>"$RACKTEL_HEALTH_LOG"
    elif [ -n "$said" ]; then
        printf '%s\n' "$said" | logger -t racktel -p daemon.warning
    fi
) </dev/null
exit 0
