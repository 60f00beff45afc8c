"""`racktel components`."""

import click

from racktel.system import registry


def _names(_: click.Context, __: click.Parameter, begun: str) -> list[str]:
    names = {name for section in registry.SECTIONS for name in registry.names(section)}
    return sorted(name for name in names if name.startswith(begun))


@click.command()
@click.argument("name", required=False, shell_complete=_names)
@click.option("--markdown", is_flag=True, help="Print the whole reference as Markdown.")
def components(name: str | None, markdown: bool) -> None:
    """List the installed components, or show the settings and metrics of one.

    \b
    Examples:
      racktel components
      racktel components redfish
    """
    from racktel.cli import reference
    from racktel.config.bind import suggest
    from racktel.errors import ConfigError

    if markdown:
        click.echo(reference.markdown(), nl=False)
        return
    entries = reference.entries()
    if name:
        chosen = [entry for entry in entries if name in entry.names]
        if not chosen:
            known = {known for entry in entries for known in entry.names}
            raise ConfigError(f"no component is called `{name}`; {suggest(name, known)}")
        click.echo("\n".join(map(reference.plain, chosen)), nl=False)
    else:
        for section in dict.fromkeys(entry.section for entry in entries):
            click.echo(f"{section}:")
            for entry in (entry for entry in entries if entry.section == section):
                click.echo(f"  {', '.join(entry.names):<28} {entry.summary.splitlines()[0]}")
