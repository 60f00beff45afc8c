"""From files, or the built-in tiers' names, to a checked configuration."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any

from racktel.config.bind import bind, known_keys, mapping, sequence, suggest
from racktel.config.document import Node, merge, read_document, unset_variables_reported, variables
from racktel.config.mistakes import Mistakes
from racktel.config.unfinished import check_unfinished
from racktel.config.unhonoured import find_unhonoured
from racktel.engine.configuration import ComponentConfig, Config, PipelineConfig
from racktel.engine.go_collector import obstacle
from racktel.engine.service_settings import ServiceSettings
from racktel.errors import ConfigError
from racktel.model.signal import Signal
from racktel.system import registry

_ID = re.compile(r"([a-zA-Z][0-9a-zA-Z_]{0,62})(?:/(\S{1,1024}))?")
_STAGES = ("receivers", "processors", "exporters")
_OFF = ("", "false", "no", "off", "0")


def built_in_configs() -> dict[str, Path]:
    folder = Path(str(resources.files("racktel.pipelines")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_configs(names: Sequence[str]) -> Node:
    """Files or built-in names, merged in order."""
    built_in = built_in_configs()
    documents = []
    for name in names:
        if name in built_in and not Path(name).is_file():
            name = str(built_in[name])
        elif not Path(name).exists():
            raise ConfigError(
                f"{name}: no such file, nor one of the built-in {', '.join(built_in)}"
            )
        documents.append(read_document(name))
    return reduce(merge, documents)


@unset_variables_reported()
def load_config(document: Node) -> Config:
    """Raises ConfigError, with a line for each mistake."""
    return Loader(document).config()


@unset_variables_reported()
def load_receivers(document: Node) -> list[ComponentConfig]:
    """Every receiver that the document defines, whether or not a pipeline uses it."""
    loader = Loader(document)
    loader.mistakes.raise_any()
    return [one for (section, _), one in loader.loaded.items() if section == "receivers"]


class Loader:
    """Goes on past a mistake, and passes over what depends on it."""

    def __init__(self, document: Node, check_left_out: bool = False) -> None:
        self.mistakes = Mistakes()
        self.loaded: dict[tuple[str, str], ComponentConfig] = {}  # neither off nor wrong
        self.used: dict[tuple[str, str], ComponentConfig] = {}  # those that `service` names
        self._document = document
        self._check_left_out = check_left_out
        sections = [*registry.SECTIONS, "connectors", "service"]
        self._top = known_keys(document, "", sections, self.mistakes)
        self._is_section_lost = bool(self.mistakes)  # a misspelt one would undefine all it holds
        self._defined = {
            section: mapping(self._top[section], section) if section in self._top else {}
            for section in registry.SECTIONS
        }
        self._connectors = mapping(self._top.get("connectors", Node(None, "")), "connectors")
        for name, node in self._connectors.items():
            self.mistakes.add(node.error("connectors", obstacle("connectors", name) or ""))
        self._undefined: list[str] = []
        self._kinds: dict[tuple[str, str], Any] = {}
        self._left_out: dict[str, str] = {}
        self._unhonoured: dict[tuple[str, str], list[str]] = {}
        for section, components in self._defined.items():
            for name in components:
                with self.mistakes.noting():
                    self._load(section, name)

    def config(self) -> Config:
        if "service" not in self._top:
            self.mistakes.raise_any()
            raise self._document.error(
                "", "`service.pipelines` is missing, so there is nothing to run"
            )
        node, own_keys = self._top["service"], ("pipelines", "extensions")
        keys, nothing = [*own_keys, *ServiceSettings.__dataclass_fields__], Node(None, node.where)
        with self.mistakes.noting():
            service = known_keys(node, "service", keys, self.mistakes)
            pipelines: list[PipelineConfig] = []
            for name, body in mapping(
                service.get("pipelines", nothing), "service.pipelines"
            ).items():
                with self.mistakes.noting():
                    pipelines += filter(None, [self._pipeline(name, body)])
            listed = self._listed(
                "extensions", service.get("extensions", nothing), "service.extensions"
            )
            rest = replace(node, content={k: v for k, v in service.items() if k not in own_keys})
            settings = bind(rest, ServiceSettings, "service")
        self.mistakes.raise_any()
        if not pipelines:
            raise node.error("service", "no pipeline has both a receiver and an exporter")
        used = [one for p in pipelines for one in p.receivers + p.processors + p.exporters] + listed
        warnings = [text for one in used for text in self._unhonoured[one.section, one.id]]
        warnings += [*find_unhonoured(rest, settings, "service"), *self._undefined]
        return Config(pipelines, listed, settings, self._left_out, list(dict.fromkeys(warnings)))

    def _load(self, section: str, name: str) -> None:
        node, path = self._defined[section][name], f"{section}.{name}"
        parts = _ID.fullmatch(name)
        if not parts:
            raise node.error(section, f"`{name}` is not an id of the form `type` or `type/name`")
        keys = dict(mapping(node, path))
        why_off = _why_off(keys.pop("only_if", None), keys.pop("unless", None), path)
        if why_off:
            self._left_out[path] = why_off
            if not self._check_left_out:
                return
        known = registry.names(section)
        if parts[1] not in known:
            unknown = f"unknown type `{parts[1]}`; {suggest(parts[1], known)}"
            raise node.error(section, obstacle(section, parts[1]) or unknown)
        try:
            kind = self._kinds[section, name] = registry.load(section, parts[1])
        except ConfigError as error:
            if not why_off:
                raise node.error(path, str(error)) from None
            self._left_out[path] += f"; its keys are not checked, since {error}"
            return
        node = replace(node, content={} if kind.takes_any_keys else keys)
        if why_off:
            check_unfinished(node, kind.settings_class, path, self.mistakes)
            return
        settings = bind(node, kind.settings_class, path)
        self._unhonoured[section, name] = list(find_unhonoured(node, settings, path))
        if kind.takes_any_keys:
            warning = f"{node.where}: {path} is not honoured: it does nothing here"
            self._unhonoured[section, name].append(warning)
        self.loaded[section, name] = ComponentConfig(section, name, kind, settings)

    def _listed(
        self, section: str, node: Node, path: str, signal: Signal | None = None
    ) -> list[ComponentConfig]:
        names: list[str] = []
        defined = self._defined[section]
        for item in sequence(node, path):
            name = bind(item, str, path)
            kind = self._kinds.get((section, name))
            if section != "processors" and name in self._connectors:
                continue
            if section == "processors" and _is_idle(name, defined):
                why = f"`{name}` is not defined, so it has no action and is left out"
                self._undefined.append(str(item.error(path, why)))
            elif name not in defined and (defined or not self._is_section_lost):
                hint = suggest(name, defined) if defined else "add it"
                self.mistakes.add(
                    item.error(path, f"`{name}` is not defined under `{section}`; {hint}")
                )
            elif name in names:
                self.mistakes.add(item.error(path, f"`{name}` is listed twice"))
            elif signal and kind and signal not in kind.signals:
                pipeline = path.rpartition(".")[0]
                self.mistakes.add(node.error(pipeline, f"`{name}` does not handle {signal}"))
            names.append(name)
        found = {key: self.loaded[key] for name in names if (key := (section, name)) in self.loaded}
        self.used |= found
        return list(found.values())

    def _pipeline(self, name: str, node: Node) -> PipelineConfig | None:
        """None if all its receivers or all its exporters are switched off."""
        path, word = f"service.pipelines.{name}", name.partition("/")[0]
        if word not in list(Signal):
            unknown = f"`{word}` is not a signal; {suggest(word, Signal)}"
            raise node.error(path, obstacle("pipelines", word) or unknown)
        signal, given = Signal(word), mapping(node, path, _STAGES)
        stages = []
        for stage in _STAGES:
            listing = given.get(stage, Node(None, node.where))
            if stage != "processors" and not sequence(listing, path):
                self.mistakes.add(
                    listing.error(path, f"a pipeline needs at least one of `{stage}`")
                )
            stages.append(self._listed(stage, listing, f"{path}.{stage}", signal))
        if stages[0] and stages[2]:
            return PipelineConfig(name, signal, *stages)
        self._left_out[f"pipeline {name}"] = f"it has no {'exporter' if stages[0] else 'receiver'}"
        return None


def _is_idle(name: str, defined: dict[str, Node]) -> bool:
    """The Helm chart's example lists `resource` without defining it.

    Any other name stays a mistake, as in the Collector: it may have been meant to remove secrets.
    So does this one if a name like it is defined.
    """
    return (
        name == "resource"
        and not difflib.get_close_matches(name, defined, 1, 0.75)
        and not any(other.startswith(f"{name}/") for other in defined)
    )


def _why_off(only_if: Node | None, unless: Node | None, path: str) -> str:
    if unless and bind(unless, str, f"{path}.unless").strip().lower() not in _OFF:
        return f"{' or '.join(variables(unless)) or '`unless`'} is set"
    if only_if and (value := bind(only_if, str, f"{path}.only_if").strip().lower()) in _OFF:
        return (
            f"{' or '.join(variables(only_if)) or '`only_if`'} is {'off' if value else 'not set'}"
        )
    return ""
