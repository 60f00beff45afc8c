"""What a record says about its file."""

import grp
import os
import pwd
from collections.abc import Callable
from typing import Any

from .settings import FilelogSettings


def file_attributes(settings: FilelogSettings, path: str, status: os.stat_result) -> dict[str, Any]:
    readers: dict[str, Callable[[], str]] = {
        "name": lambda: os.path.basename(path),
        "path": lambda: path,
        "name_resolved": lambda: os.path.basename(os.path.realpath(path)),
        "path_resolved": lambda: os.path.realpath(path),
        "owner.name": lambda: _name(pwd.getpwuid, status.st_uid),
        "owner.group.name": lambda: _name(grp.getgrgid, status.st_gid),
        "permissions": lambda: f"{status.st_mode & 0o777:03o}",
    }
    return {
        f"log.file.{key}": read()
        for key, read in readers.items()
        if getattr(settings, f"include_file_{key.replace('.', '_')}")
    }


def _name(look_up: Callable[[int], Any], number: int) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)
