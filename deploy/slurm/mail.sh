#!/bin/sh
# Slurm's MailProg, called as: -s SUBJECT ADDRESS. It adds the job's report to the mail.
# Slurm gives it no PATH. Set RACKTEL_JOBS_URL in the file below, and RACKTEL (the program) if it is
# not on this PATH. The file is read in a subshell, where a mistake in it can do no harm.
PATH=/usr/local/bin:/usr/bin:/bin
export PATH
(
    set -a
    settings=${RACKTEL_HOOK_SETTINGS:-/etc/racktel/hooks.env}
    [ -r "$settings" ] && . "$settings"
    timeout -s KILL 110 "${RACKTEL:-racktel}" jobs mail -s "$2" -- "$3"
) </dev/null && exit 0

# racktel sent nothing, so do as Slurm does without it. To some mail programs, an address with
# other characters than these is a file or a command.
case $3 in
    '' | -* | +* | *[!A-Za-z0-9_.,@+=\'-]*) exit 1 ;;
esac
exec mail -s "$(printf %s "$2" | tr '[:cntrl:]' ' ')" "$3" </dev/null
