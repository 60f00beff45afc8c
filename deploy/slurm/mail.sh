#!/bin/sh
# Slurm's MailProg, called as: -s SUBJECT ADDRESS. It adds the job's report to the mail.
# Slurm gives it no PATH. Set RACKTEL_JOBS_URL in the file below, and RACKTEL (the program) if it is
# not on this PATH. The file is read in a subshell, where a mistake in it can do no harm.
PATH=/usr/local/bin:/usr/bin:/bin
export PATH
began=$(date +%s)
waited() { echo $(($(date +%s) - began)); }

# slurmctld runs 64 of these at once. They stand in a few lines, each of which has one racktel
# running. The arguments are a line's name and the seconds to stand in it.
take_turn() {
    lines=${TMPDIR:-/tmp}/racktel-mail-$(id -u)
    mkdir -m 700 "$lines" 2>/dev/null
    # Another user who made that folder first must not be able to hold up the mail.
    [ -O "$lines" ] && [ ! -L "$lines" ] || return 0
    exec 9>"$lines/$1" && flock -w "$2" 9
}

(
    set -a
    settings=${RACKTEL_HOOK_SETTINGS:-/etc/racktel/hooks.env}
    [ -r "$settings" ] && . "$settings"
    report=--plain
    case $2 in
        *' Ended'* | *' Failed'*) take_turn "report$(($$ % 3))" 85 && report= ;;
    esac
    # With no turn here either, it goes out of turn: a site may have no other way to send mail.
    [ "$report" ] && take_turn plain $((95 - $(waited)))
    timeout -s KILL $((114 - $(waited))) "${RACKTEL:-racktel}" jobs mail $report \
        --waited "$(waited)" -s "$2" -- "$3"
) </dev/null && exit 0

# racktel sent nothing, so do as Slurm does without it. To some mail programs, an address with
# other characters than these is a file or a command.
case $3 in
    '' | -* | +* | *[!A-Za-z0-9_.,@+=\'-]*) exit 1 ;;
esac
exec mail -s "$(printf %s "$2" | tr '[:cntrl:]' ' ')" "$3" </dev/null
