"""sacct's columns, and what each can hold. A row with too many delimiters is read by that."""

import re
from collections.abc import Iterator, Sequence

from racktel.jobs.importers.slurm import values

TACC_COLUMNS = """jobid user account start end submit partition timelimit jobname state nnodes
reqcpus nodelist""".split()
ID_COLUMNS = ("jobid", "jobidraw")
TIME_COLUMNS = ("submit", "start", "end")
MAX_TRIES = 20_000  # at sharing out one row's surplus delimiters

# Names that administrators choose. They hold a delimiter only if no user's text can.
_SITE_NAMES = "account partition qos qosreq reqreservation reservation mcslabel".split()
_NUMBER = r"[0-9][0-9.,' -]*[A-Za-z]{0,2}\??|UNLIMITED|Partition_Limit|INVALID|Unknown"
_SHAPES = {
    values.JOB_ID.pattern: "jobid jobidraw",
    r"[0-9]{9,10}|0|Unknown|None|.*[0-9]:[0-9]{2}.*": "submit eligible start end",
    r"[0-9-]+:[0-9:.,]+|UNLIMITED|Partition_Limit|INVALID": """avecpu cputime elapsed mincpu planned
        plannedcpu reserved resvcpu suspended systemcpu timelimit totalcpu usercpu""",
    r"[0-9:]+": "exitcode derivedexitcode",
    rf"(?:[A-Z]+_[A-Z_]+|(?i:{'|'.join(values.STATES)}))\+?(?: by -?[0-9]+)?": "state",
    _NUMBER: """alloccpus allocnodes associd avecpufreq avediskread avediskwrite avepages averss
        avevmsize consumedenergy consumedenergyraw cputimeraw dbindex elapsedraw gid maxdiskread
        maxdiskreadtask maxdiskwrite maxdiskwritetask maxpages maxpagestask maxrss maxrsstask
        maxvmsize maxvmsizetask mincputask ncpus nnodes ntasks plannedcpuraw priority qosraw reqcpus
        reqmem reqnodes reservationid restarts resvcpuraw segmentsize timelimitraw uid wckeyid""",
    r"[\w/:.,+-]++=\S*": "alloctres reqtres "
    + " ".join(
        f"tresusage{way}{figure}"
        for way in ("in", "out")
        for figure in "ave max maxnode maxtask min minnode mintask tot".split()
    ),
    r"[\w.,\[\]-]+|None assigned|\(null\)": """nodelist failednode maxdiskreadnode maxdiskwritenode
        maxpagesnode maxrssnode maxvmsizenode mincpunode""",
    r"[^\s/]+": " ".join(("user cluster sluid originalsluid", *_SITE_NAMES)),
    r".*": """allocgres blockid exclusive flags group layout oversubscribe reason reqcpufreq
        reqcpufreqgov reqcpufreqmax reqcpufreqmin reqgres""",
}
_USERS_TEXTS = {
    r"(?s:.*)": """jobname comment admincomment systemcomment submitline extra container stderr
        stdin stdout wckey""",
    r"(?s:/.*)": "workdir",
    r"[\w.,:=+*&|!()\[\]@; -]*": "constraints licenses",
}


def _by_column(shapes: dict[str, str]) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(shape) for shape, names in shapes.items() for name in names.split()}


_FIXED = _by_column(_SHAPES)
_FREE = _by_column(_USERS_TEXTS)
KNOWN = frozenset({*_FIXED, *_FREE})


def is_free(column: str) -> bool:
    """Whether it can hold anything that a user types. One that we do not know may."""
    return bool(column) and column not in _FIXED


def fits(column: str, text: str) -> bool:
    shape = _FIXED.get(column) or _FREE.get(column)
    if not (text := text.strip(" \t")):
        return column not in ID_COLUMNS
    return bool(shape.fullmatch(text) if shape else column)


def alignments(columns: Sequence[str], cells: list[str], delimiter: str) -> list[list[str]]:
    """Each way to join neighbouring cells so that every column holds what it can."""
    free = {at for at, name in enumerate(columns) if is_free(name)}
    named = {at for at, name in enumerate(columns) if name in _SITE_NAMES}
    tries = 0

    def fill(at: int, taken: int, wide: set[int]) -> Iterator[list[str]]:
        nonlocal tries
        if at == len(columns):
            yield []
            return
        most = len(cells) - taken - (len(columns) - at - 1) if at in wide else 1
        for width in range(most if at == max(wide) else 1, most + 1):
            tries += 1 + width // 10
            if tries > MAX_TRIES:
                raise ValueError(f"its texts hold too many `{delimiter}` to tell them apart")
            text = delimiter.join(cells[taken : taken + width])
            if fits(columns[at], text):
                yield from ([text, *rest] for rest in fill(at + 1, taken + width, wide))

    for wide in filter(None, (free, named and free | named)):
        if found := list(fill(0, 0, wide)):
            return found
    return []
