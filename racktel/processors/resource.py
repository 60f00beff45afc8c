"""The `resource` processor."""

from racktel.api import Batch, BoundedCache, Context, Processor, Resource, Settings, setting
from racktel.processors.actions import Action, Known, apply, from_origin


class ResourceSettings(Settings):
    attributes: list[Action] = setting("Applied in order.")


class ResourceProcessor(Processor[ResourceSettings]):
    """Changes resource attributes, and can stamp the sender's identity. It decodes no point."""

    reads_items = False

    def __init__(self, settings: ResourceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._changed: BoundedCache[tuple[Resource, Known], Resource] = BoundedCache(64 * 2**20)
        self._reads_origin = any(step.from_context for step in settings.attributes)
        self._no_origin = from_origin(settings.attributes, {})

    def process(self, batch: Batch) -> Batch:
        known = self._no_origin
        if self._reads_origin:
            known = from_origin(self.settings.attributes, batch.origin)
        return batch.with_parts([(self._change(one, known), chunk) for one, chunk in batch.parts])

    def _change(self, resource: Resource, known: Known) -> Resource:
        if changed := self._changed.get((resource, known)):
            return changed
        attributes = dict(resource.attributes)
        apply(self.settings.attributes, known, attributes)
        changed = resource.with_attributes(attributes)
        weight = 1000 + 4 * (len(resource.fields) + len(changed.fields)) + sum(map(len, known))
        return self._changed.put((resource, known), changed, weight)
