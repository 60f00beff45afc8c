"""The site's rules on the command line: `--rules`, `racktel jobs rules` and `validate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from racktel.cli.job_source import db_option
from racktel.errors import ConfigError

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

rules_option = click.option(
    "--rules",
    default="",
    envvar="RACKTEL_JOB_RULES",
    metavar="FILE",
    help="The site's rules. They replace the store's, for all its users and all later jobs. "
    "Default: $RACKTEL_JOB_RULES, or else those that the store has.",
)


def open_with_rules(url: str, path: str, create: bool = False) -> "JobStore":
    """Only this command goes by the file, until `keep_rules`."""
    from racktel.jobs.analysis.rules_file import read_rules
    from racktel.jobs.store import JobStore

    rules = read_rules(path) if path else None
    store = click.get_current_context().with_resource(JobStore(url, create=create, rules=rules))
    store.database.open()
    if not rules:
        store.kept_rules.current()
        if problem := store.kept_rules.problem:
            raise ConfigError(f"{problem}\ninstall the site's plugins here, or give --rules")
    return store


def keep_rules(store: "JobStore", path: str) -> None:
    """Call it once the arguments are checked, so that a refused command changes nothing."""
    if path and store.kept_rules.replace(store.rules):
        click.echo(
            f"The store now goes by the rules in {path}, for all its users and all later jobs. "
            "A cluster tier with `rules` puts its own back when it starts or reloads.",
            err=True,
        )


def validate_rules(paths: Sequence[str]) -> list[str]:
    """Checks those of them that hold a site's rules, and returns the others."""
    import os

    from racktel.config.document import read_document
    from racktel.config.mistakes import Mistakes

    others, mistakes = [], Mistakes()
    for path in paths:
        try:
            content = read_document(path).content if os.path.isfile(path) else None
        except ConfigError:  # it is named with the configuration's other mistakes
            content = None
        keys = set(content) if isinstance(content, dict) else set()
        if not keys or keys & {"receivers", "processors", "exporters", "extensions", "service"}:
            others.append(path)
            continue
        from difflib import get_close_matches

        from racktel.jobs.analysis.rules_file import SECTIONS, read_rules

        if not any(get_close_matches(key[:40].lower(), SECTIONS, 1, 0.8) for key in keys):
            others.append(path)
            continue
        with mistakes.noting():
            read_rules(path)
            click.echo(f"{path}: the site's rules are valid")
    mistakes.raise_any()
    return others


@click.command("rules")
@db_option
@click.option("--thresholds", is_flag=True, help="List every finding's thresholds in force.")
@click.option("--applications", is_flag=True, help="List the table of applications in force.")
def show_rules(db: str, thresholds: bool, applications: bool) -> None:
    """Print the site's rules that the store goes by, as YAML.

    \b
    Examples:
      racktel jobs rules > rules.yaml
      racktel jobs rules --thresholds
    """
    from racktel.jobs.reports import rules as report
    from racktel.jobs.reports.text import printable

    rules = open_with_rules(db, "").rules
    lines = [*report.thresholds(rules)] * thresholds + [*report.applications(rules)] * applications
    if not (lines or rules.text):
        click.echo("The store has no rules of the site's; see --thresholds.", err=True)
    for line in lines or rules.text.splitlines():
        click.echo(printable(line))
