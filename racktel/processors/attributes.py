"""The `attributes` processor."""

from functools import partial

from racktel.api import (
    Batch,
    BoundedCache,
    Context,
    Frame,
    Layout,
    PerLayout,
    Processor,
    Resource,
    Series,
    Settings,
    Signal,
    frame_of,
    setting,
)
from racktel.model.batch import Chunk
from racktel.processors.actions import Action, Known, apply, from_origin
from racktel.processors.conditions import Item, mask_of
from racktel.processors.matching import Match, chosen
from racktel.processors.scopes import Records, edit_pairs

# Values from the request give each sender its own layout. For many senders use `resource`.
_VARIANTS_PER_LAYOUT = 16


class AttributesSettings(Settings):
    actions: list[Action] = setting("Applied in order.")
    include: Match | None = setting("Change only what matches.", default=None)
    exclude: Match | None = setting("Leave what matches alone.", default=None)


class AttributesProcessor(Processor[AttributesSettings]):
    """Changes the attributes of points, log records and spans.

    Points that become alike are not merged.
    """

    def __init__(self, settings: AttributesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._chosen = {s: chosen(settings.include, settings.exclude, s) for s in Signal}
        # None stands for the layout itself, which its own entry must not keep alive.
        self._variants: PerLayout[BoundedCache[tuple[Known, bytes], tuple[Layout | None]]] = (
            PerLayout(lambda _: BoundedCache(_VARIANTS_PER_LAYOUT))
        )

    def process(self, batch: Batch) -> Batch:
        known = from_origin(self.settings.actions, batch.origin)
        if batch.signal is Signal.METRICS:
            return batch.with_parts(
                (r, self._points(r, frame_of(c), known)) for r, c in batch.parts
            )
        return batch.with_parts(
            (r, self._records(batch.signal, r, c, known)) for r, c in batch.parts
        )

    def _points(self, resource: Resource, frame: Frame, known: Known) -> Frame:
        mask = mask_of(self._chosen[Signal.METRICS], resource, frame)
        variants, key = self._variants(frame.layout), (known, mask.tobytes())
        found = variants.get(key)
        if found is None:
            pairs = zip(frame.layout.series, mask.tolist(), strict=True)
            series = [self._changed(one, known) if is_chosen else one for one, is_chosen in pairs]
            is_same = all(a is b for a, b in zip(series, frame.layout.series, strict=True))
            found = variants.put(key, (None if is_same else Layout(frame.layout.scope, series),))
        return Frame(found[0], frame.row) if found[0] else frame

    def _changed(self, series: Series, known: Known) -> Series:
        attributes = dict(series.attributes)
        apply(self.settings.actions, known, attributes)
        pairs = tuple(attributes.items())
        # By their text, since Python takes 1, 1.0 and True for equal.
        is_same = pairs == series.attributes and repr(pairs) == repr(series.attributes)
        return series if is_same else series._replace(attributes=pairs)

    def _records(self, signal: Signal, resource: Resource, chunk: Chunk, known: Known) -> Chunk:
        records, edit = Records(signal, chunk), partial(apply, self.settings.actions, known)
        for one in records.items:
            if self._chosen[signal].holds(Item(resource.attributes, records.scope, one, one)):
                edit_pairs(one.attributes, edit)
        return records.encode()
