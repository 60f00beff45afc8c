"""The `resource` processor."""

from typing import Any, Literal

from racktel.caching import BoundedCache
from racktel.component import Context, Processor
from racktel.config.settings import Settings, setting
from racktel.model.batch import Batch
from racktel.model.resource import Resource


class Action(Settings):
    key: str = setting("The attribute.")
    action: Literal["insert", "update", "upsert", "delete"] = setting(
        "`insert` sets it if absent, `update` if present, `upsert` always."
    )
    value: Any = setting("Its new value.", default=None)

    def check(self) -> None:
        if self.action != "delete" and not isinstance(self.value, str | int | float):
            raise ValueError(f"`{self.action}` needs a single `value`")


class ResourceSettings(Settings):
    attributes: list[Action] = setting("Applied in order.")


class ResourceProcessor(Processor[ResourceSettings]):
    """Sets and deletes resource attributes. It never decodes a point."""

    def __init__(self, settings: ResourceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._changed: BoundedCache[Resource, Resource] = BoundedCache(32 * 2**20)

    def process(self, batch: Batch) -> Batch:
        return batch.with_parts((self._change(resource), chunk) for resource, chunk in batch.parts)

    def _change(self, resource: Resource) -> Resource:
        if known := self._changed.get(resource):
            return known
        attributes = dict(resource.attributes)
        for step in self.settings.attributes:
            if step.action == "delete":
                attributes.pop(step.key, None)
            elif step.action == "upsert" or (step.key in attributes) == (step.action == "update"):
                attributes[step.key] = step.value
        changed = resource.with_attributes(attributes)
        return self._changed.put(resource, changed, 500 + 2 * len(changed.fields))
