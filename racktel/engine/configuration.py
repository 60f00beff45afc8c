"""A whole configuration: which components exist and how pipelines join them."""

from dataclasses import dataclass, field
from typing import Any

from racktel.component import Component
from racktel.config.settings import Settings
from racktel.engine.service_settings import ServiceSettings
from racktel.model.signal import Signal


@dataclass(frozen=True)
class ComponentConfig:
    section: str
    id: str
    kind: type[Component[Any]]
    settings: Settings


@dataclass(frozen=True)
class PipelineConfig:
    id: str
    signal: Signal
    receivers: list[ComponentConfig]
    processors: list[ComponentConfig]
    exporters: list[ComponentConfig]


@dataclass(frozen=True)
class Config:
    pipelines: list[PipelineConfig]
    extensions: list[ComponentConfig] = field(default_factory=list)
    service: ServiceSettings = field(default_factory=ServiceSettings)
    left_out: dict[str, str] = field(default_factory=dict)  # by `only_if`: what, and why
    unhonoured: list[str] = field(default_factory=list)  # a warning for each such key in use
