"""From files, or the built-in tiers' names, to a checked configuration."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from importlib import resources
from pathlib import Path

from racktel.config.bind import bind, mapping, sequence, suggest
from racktel.config.document import Node, merge, read_document, variables
from racktel.config.unhonoured import find_unhonoured
from racktel.engine.configuration import ComponentConfig, Config, PipelineConfig
from racktel.engine.service_settings import ServiceSettings
from racktel.errors import ConfigError
from racktel.model.signal import Signal
from racktel.system import registry

_ID = re.compile(r"([a-zA-Z][0-9a-zA-Z_]{0,62})(?:/(\S{1,1024}))?")
_STAGES = ("receivers", "processors", "exporters")
_CONDITION = "only_if"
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


def load_config(document: Node) -> Config:
    loader = _Loader(document)
    if "service" not in loader.top:
        raise document.error("", "`service.pipelines` is missing, so there is nothing to run")
    node = loader.top["service"]
    own_keys = ("pipelines", "extensions")
    service = mapping(node, "service", [*own_keys, *ServiceSettings.__dataclass_fields__])
    declared = mapping(service.get("pipelines", Node(None, node.where)), "service.pipelines")
    pipelines = [p for name, body in declared.items() if (p := loader.pipeline(name, body))]
    if not pipelines:
        raise node.error("service", "no pipeline has both a receiver and an exporter")
    extensions = service.get("extensions", Node(None, node.where))
    rest = replace(node, content={k: v for k, v in service.items() if k not in own_keys})
    listed = loader.listed("extensions", extensions, "service.extensions")
    settings = bind(rest, ServiceSettings, "service")
    used = [one for p in pipelines for one in p.receivers + p.processors + p.exporters] + listed
    warnings = [text for one in used for text in loader.unhonoured[one.section, one.id]]
    warnings += find_unhonoured(rest, settings, "service")
    return Config(pipelines, listed, settings, loader.left_out, list(dict.fromkeys(warnings)))


def load_receivers(document: Node) -> list[ComponentConfig]:
    """Every receiver that the document defines, whether or not a pipeline uses it."""
    loader = _Loader(document)
    found = [loader.component("receivers", name) for name in loader.defined["receivers"]]
    return [receiver for receiver in found if receiver]


class _Loader:
    def __init__(self, document: Node) -> None:
        self.top = mapping(document, "", [*registry.SECTIONS, "service"])
        self.defined = {
            section: mapping(self.top[section], section) if section in self.top else {}
            for section in registry.SECTIONS
        }
        self.left_out: dict[str, str] = {}
        self.unhonoured: dict[tuple[str, str], list[str]] = {}
        self._loaded: dict[tuple[str, str], ComponentConfig | None] = {}
        for section, components in self.defined.items():
            for name in components:
                self.component(section, name)

    def component(self, section: str, name: str) -> ComponentConfig | None:
        """None if its `only_if` or `unless` switches it off."""
        if (section, name) not in self._loaded:
            self._loaded[section, name] = self._load(section, name)
        return self._loaded[section, name]

    def _load(self, section: str, name: str) -> ComponentConfig | None:
        node, path = self.defined[section][name], f"{section}.{name}"
        parts = _ID.fullmatch(name)
        if not parts:
            raise node.error(section, f"`{name}` is not an id of the form `type` or `type/name`")
        keys = dict(mapping(node, path))
        if written := keys.pop("unless", None):
            if bind(written, str, f"{path}.unless").strip().lower() not in _OFF:
                self.left_out[path] = f"{' or '.join(variables(written)) or '`unless`'} is set"
                return None
        if _CONDITION in keys:
            written = keys.pop(_CONDITION)
            condition = bind(written, str, f"{path}.{_CONDITION}")
            if condition.strip().lower() in _OFF:
                state = "off" if condition.strip() else "not set"
                self.left_out[path] = f"{' or '.join(variables(written)) or '`only_if`'} is {state}"
                return None
        known = registry.names(section)
        if parts[1] not in known:
            raise node.error(section, f"unknown type `{parts[1]}`; {suggest(parts[1], known)}")
        try:
            kind = registry.load(section, parts[1])
        except ConfigError as error:
            raise node.error(path, str(error)) from None
        keys = {} if kind.takes_any_keys else keys
        node = replace(node, content=keys)
        settings = bind(node, kind.settings_class, path)
        self.unhonoured[section, name] = list(find_unhonoured(node, settings, path))
        return ComponentConfig(section, name, kind, settings)

    def listed(self, section: str, node: Node, path: str) -> list[ComponentConfig]:
        names: list[str] = []
        for item in sequence(node, path):
            name = bind(item, str, path)
            if name not in self.defined[section]:
                hint = suggest(name, self.defined[section]) if self.defined[section] else "add it"
                raise item.error(path, f"`{name}` is not defined under `{section}`; {hint}")
            if name in names:
                raise item.error(path, f"`{name}` is listed twice")
            names.append(name)
        return [found for name in names if (found := self.component(section, name))]

    def pipeline(self, name: str, node: Node) -> PipelineConfig | None:
        """None if all its receivers or all its exporters are switched off."""
        path, word = f"service.pipelines.{name}", name.partition("/")[0]
        if word not in list(Signal):
            raise node.error(path, f"`{word}` is not a signal; {suggest(word, Signal)}")
        signal, given = Signal(word), mapping(node, path, _STAGES)
        stages = []
        for stage in _STAGES:
            listing = given.get(stage, Node(None, node.where))
            if stage != "processors" and not sequence(listing, path):
                raise listing.error(path, f"a pipeline needs at least one of `{stage}`")
            stages.append(self.listed(stage, listing, f"{path}.{stage}"))
            for member in stages[-1]:
                if signal not in member.kind.signals:
                    raise listing.error(path, f"`{member.id}` does not handle {signal}")
        if stages[0] and stages[2]:
            return PipelineConfig(name, signal, *stages)
        self.left_out[f"pipeline {name}"] = f"it has no {'exporter' if stages[0] else 'receiver'}"
        return None
