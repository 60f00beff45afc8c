"""Puts Telegraf's plugins together as one configuration, and lists what was left behind."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from racktel.config.bind import bind, field_types
from racktel.config.document import parse_document
from racktel.convert.inputs import INPUTS, gives_logs
from racktel.convert.outputs import OUTPUTS
from racktel.convert.table import Converted, PluginTable, Unsupported, parse_toml
from racktel.errors import ConfigError
from racktel.model.resource import HOST
from racktel.model.signal import Signal
from racktel.system import registry

MAX_PLUGINS = 2000
MAX_ENTRIES = 1000  # of one list that are tried singly, when racktel refuses the whole

_ADDRESS_LISTS = ("urls", "servers", "domains", "files")
_LISTENERS = ("influxdb", "otlp", "syslog", "socket_listener")
_SLOW_PARTS = ("disk", "netstat", "ethtool", "net")


class Conversion:
    """`files` maps a name to its text. As with Telegraf's folder, their plugins add up."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.notes: list[str] = []
        self._sections: dict[str, dict[str, dict[str, Any]]] = {
            "receivers": {},
            "processors": {},
            "exporters": {},
        }
        self._documents = [parse_toml(text, name, self.notes) for name, text in files.items()]
        agent = PluginTable("agent", self._merged("agent"))
        self._interval = {"collection_interval": "10s"}
        self._interval |= agent.duration("interval", "collection_interval")
        self._tags(agent, self._merged("global_tags"))
        for table in self._plugins("inputs"):
            self._convert(table, "receivers", INPUTS)
        for table in self._plugins("outputs"):
            self._convert(table, "exporters", OUTPUTS)
        for section in "processors", "aggregators", "secretstores":
            self.notes += [f"{table.name}: not carried over" for table in self._plugins(section)]
        for document in self._documents:
            self.notes += [f"`{key}` is no section of Telegraf's; left out" for key in document]
        if not self._sections["receivers"]:
            raise ConfigError("\n  ".join(["found no input that racktel can read", *self.notes]))
        self._finish_agent(agent)
        self._pipelines = self._signal_pipelines(Signal.METRICS)
        self._pipelines |= self._signal_pipelines(Signal.LOGS)
        self.notes = ["".join(c if c.isprintable() else "?" for c in note) for note in self.notes]

    def as_yaml(self) -> str:
        heading = ["Converted from Telegraf's configuration."]
        if self.notes:
            heading += ["What differs:", *(f"- {note}" for note in self.notes)]
        sections = {name: own for name, own in self._sections.items() if own}
        body = _dump(sections | {"service": {"pipelines": self._pipelines}})
        return "".join(f"# {line}\n" for line in heading) + body

    def _merged(self, section: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for document in self._documents:
            if not isinstance(keys := document.pop(section, {}), dict):
                raise ConfigError(f"`{section}` must be a table, written [{section}]")
            merged |= keys
        return merged

    def _plugins(self, section: str) -> Iterator[PluginTable]:
        found: dict[str, list[Any]] = {}
        for document in self._documents:
            if not isinstance(plugins := document.pop(section, {}), dict):
                raise ConfigError(f"`{section}` needs a plugin's name, as in [[{section}.name]]")
            for name, given in plugins.items():
                found.setdefault(name, []).extend(given if isinstance(given, list) else [given])
        if sum(map(len, found.values())) > MAX_PLUGINS:
            raise ConfigError(f"there are more than {MAX_PLUGINS:,} {section}")
        for name, tables in found.items():
            for number, keys in enumerate(tables, 1):
                if not isinstance(keys, dict):
                    form = f"[[{section}.{name}]]"
                    self.notes.append(f"{section}.{name}: left out: it must be written {form}")
                    continue
                yield PluginTable(
                    f"{section}.{name}" + (f" #{number}" if len(tables) > 1 else ""), keys
                )

    def _convert(
        self,
        table: PluginTable,
        section: str,
        known: Mapping[str, Callable[[PluginTable], list[Converted]]],
    ) -> None:
        translate = known.get(table.name.partition(".")[2].partition(" #")[0])
        if "@{" in str(table.keys):
            table.note("secret stores are not read; replace @{...} by ${env:NAME} or ${file:PATH}")
        table.take("alias")
        try:
            if translate is None:
                advice = "; keep Telegraf for it, writing to an `influxdb` receiver"
                raise Unsupported("racktel has none like it" + advice * (section == "receivers"))
            interval = self._interval | table.duration("interval", "collection_interval")
            components = _usable(table, translate, lambda one: _checked(section, one, interval))
            if not components:
                raise Unsupported("it names no address")
        except Unsupported as reason:
            self.notes.append(f"{table.name}: left out: {reason}")
        except (TypeError, AttributeError):
            self.notes.append(f"{table.name}: left out: a value has the wrong type")
        else:
            for component in components:
                self._add(section, component)
            self.notes += dict.fromkeys(table.report())

    def _add(self, section: str, component: Converted) -> None:
        """Host inputs of one interval share a receiver, which then reads /proc/stat once."""
        kind, settings = component
        siblings = [own for name, own in self._sections[section].items() if _kind(name) == kind]
        for other in siblings if kind == "host" else ():
            same_clock = other["collection_interval"] == settings["collection_interval"]
            if same_clock and not set(other["parts"]) & set(settings["parts"]):
                other |= settings | {"parts": other["parts"] + settings["parts"]}
                return
        self._sections[section][f"{kind}/{len(siblings) + 1}" if siblings else kind] = settings

    def _tags(self, agent: PluginTable, tags: dict[str, Any]) -> None:
        if host := agent.take("hostname"):
            action = {"key": HOST, "value": str(host), "action": "upsert"}
            self._add("processors", Converted("resource", {"attributes": [action]}))
        if tags:
            actions = [{"key": k, "value": str(v), "action": "insert"} for k, v in tags.items()]
            self._add("processors", Converted("attributes", {"actions": actions}))

    def _finish_agent(self, agent: PluginTable) -> None:
        agent.agrees(round_interval=True, omit_hostname=False, debug=False, quiet=False)
        agent.agrees(collection_jitter="0s", flush_jitter="0s", precision="0s")
        sizes = agent.renamed("metric_batch_size", "metric_buffer_limit", "flush_interval")
        if sizes:
            names = ", ".join(f"`{key}`" for key in sizes)
            agent.note(f"{names}: data is sent at once, and waits in `sending_queue` if it must")
        self.notes += agent.report()

    def _signal_pipelines(self, signal: Signal) -> dict[str, dict[str, list[str]]]:
        def members(section: str) -> list[str]:
            names = self._sections[section]
            return [n for n in names if signal in registry.load(section, _kind(n)).signals]

        receivers = [
            name
            for name in members("receivers")
            if gives_logs(Converted(_kind(name), self._sections["receivers"][name]))
            == (signal is Signal.LOGS)
        ]
        if receivers and not members("exporters"):
            if signal is Signal.METRICS:
                self._add("exporters", Converted("prometheus", {"endpoint": "localhost:9464"}))
                self.notes.append("no output was carried over; /metrics is on localhost:9464")
            else:
                self._add("exporters", Converted("debug", {"verbosity": "normal"}))
                self.notes.append("no output takes logs, so they are printed; add an exporter")
        processors = members("processors")
        groups = {str(signal): (receivers, processors)}
        if "resource" in processors:  # the agent's `hostname` must not replace other senders'
            listeners = [name for name in receivers if _kind(name) in _LISTENERS]
            groups = {
                str(signal): ([name for name in receivers if name not in listeners], processors),
                f"{signal}/received": (listeners, [one for one in processors if one != "resource"]),
            }
        return {
            name: {"receivers": first}
            | ({"processors": middle} if middle else {})
            | {"exporters": members("exporters")}
            for name, (first, middle) in groups.items()
            if first
        }


def _usable(
    table: PluginTable,
    translate: Callable[[PluginTable], list[Converted]],
    check: Callable[[Converted], Converted],
) -> list[Converted]:
    """The plugin's components, without those entries of its lists that racktel refuses."""

    def refusal(keys: dict[str, Any]) -> Unsupported | None:
        try:
            for one in translate(PluginTable(table.name, keys)):
                check(one)
        except Unsupported as reason:
            return reason
        return None

    lists = {k: v for k, v in table.keys.items() if k in _ADDRESS_LISTS and isinstance(v, list)}
    if lists and (refusal(table.keys) or "${" in str(lists)):  # a variable hides its neighbours
        # One usable entry of each list stands by while another list's are tried.
        choices = itertools.product(*(own[:MAX_ENTRIES] or [None] for own in lists.values()))
        trials = (
            table.keys | {k: [v] for k, v in zip(lists, chosen, strict=True) if v is not None}
            for chosen in itertools.islice(choices, MAX_ENTRIES)
        )
        usable = next((keys for keys in trials if not refusal(keys)), None)
        for key, entries in lists.items() if usable else ():
            table.keys[key] = kept = []
            for number, entry in enumerate(entries, 1):
                if number <= MAX_ENTRIES and (reason := refusal({**(usable or {}), key: [entry]})):
                    table.note(f"entry {number} of `{key}` is left out: {reason}")
                else:
                    kept.append(entry)
    return [check(one) for one in translate(table)]


def _checked(section: str, component: Converted, interval: dict[str, str]) -> Converted:
    """With its interval, if it polls. Raises Unsupported if racktel would refuse it."""
    settings_class = registry.load(section, component.kind).settings_class
    if "collection_interval" in field_types(settings_class):
        component = component._replace(settings=interval | component.settings)
    if any(part in _SLOW_PARTS for part in component.settings.get("parts", ())):
        component.settings["slow_interval"] = interval["collection_interval"]
    try:
        text = _dump(component.settings)
    except ConfigError as error:
        raise Unsupported(str(error)) from None
    if "${" not in text:  # variables are set where it runs, not here
        try:
            bind(parse_document(text, "converted"), settings_class, component.kind)
        except ConfigError as error:
            raise Unsupported(str(error).partition(": ")[2]) from None
    return component


def _kind(name: str) -> str:
    return name.partition("/")[0]


class _Dumper(yaml.SafeDumper):
    """Lists of plain values go on one line, and nothing becomes an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_items(self, items: list[Any]) -> yaml.Node:
        is_flat = not any(isinstance(item, list | dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)

    def represent_text(self, text: str) -> yaml.Node:
        """Only in double quotes does every kind of line break come back as it was."""
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(list, _Dumper.represent_items)
_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(document: dict[str, Any]) -> str:
    try:
        return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=200, allow_unicode=True)
    except (yaml.YAMLError, RecursionError):
        raise ConfigError("a value is of a kind that no setting takes, such as a time") from None
