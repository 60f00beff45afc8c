"""Makes a command look at what the systemd service runs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import click

from racktel.errors import ConfigError
from racktel.system.service_files import installed_service


class ChosenConfigs(NamedTuple):
    names: tuple[str, ...]
    are_the_services: bool = False
    unreadable: str = ""  # why the service's variables are missing from them


def choose_configs(given: Sequence[str], default: str = "") -> ChosenConfigs:
    """No names, or the service's tier alone, mean all that the service runs.

    Its tier or site file among other files brings only its variables.
    """
    service = installed_service()
    if service is None:
        if not (given or default):
            raise click.UsageError("give CONFIG; no service is installed in /etc/racktel")
        return ChosenConfigs(tuple(given) or (default,))
    is_all = list(given) in ([], [service.tier])
    if not (is_all or service.tier in given or os.path.realpath(service.site) in _real(given)):
        return ChosenConfigs(tuple(given))
    site = [str(service.site)] if os.path.exists(service.site) else []
    names = (service.tier, *site) if is_all else tuple(given)
    notes = [f"as the service: {' '.join(names)}, with the variables of {service.environment}"]
    if differing := service.adopt():
        notes.append(f"warning: your shell overrides {', '.join(differing)}")
    notes += (
        f"warning: {service.environment}:{line}: systemd ignores this line; write NAME=value, "
        "with no `export` or byte order mark"
        for line in service.ignored_lines[:10]
    )
    if service.unreadable:
        notes = [f"warning: this may not be what the service runs: {service.unreadable}"]
    click.echo("\n".join(notes), err=True)
    return ChosenConfigs(names, True, service.unreadable)


def _real(paths: Sequence[str]) -> list[str]:
    return [os.path.realpath(path) for path in paths]


def adopt_service_variables() -> None:
    """For commands that find the service's stores and ports through its variables."""
    try:
        if service := installed_service():
            service.adopt()
    except ConfigError as error:
        click.echo(f"warning: {error}", err=True)
