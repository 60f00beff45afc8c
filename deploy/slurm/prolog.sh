#!/bin/sh
# Slurm's prolog: tells racktel about the job. A hook that fails drains the node, so this never does.
# Slurm gives hooks no PATH. Set RACKTEL (the program) and RACKTEL_STATE_DIR in the file below if
# they are not the defaults; it is read in a subshell, where a mistake in it can do no harm.
PATH=/usr/local/bin:/usr/bin:/bin
export PATH
(
    set -a
    settings=${RACKTEL_HOOK_SETTINGS:-/etc/racktel/hooks.env}
    [ -r "$settings" ] && . "$settings"
    timeout -s KILL 5 "${RACKTEL:-racktel}" jobs begin
) </dev/null
exit 0
