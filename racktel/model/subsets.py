"""Taking some of a frame's series, when the choice is made afresh for each frame."""

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.model.layout import Frame, PerLayout, Selection

_SELECTIONS_PER_LAYOUT = 8

_selections: PerLayout[BoundedCache[bytes, Selection]] = PerLayout(
    lambda _: BoundedCache(_SELECTIONS_PER_LAYOUT)
)


def subset(frame: Frame, keep: NDArray[np.bool_]) -> Frame:
    """A choice that repeats gives the same layout, so later stages keep their compiled work."""
    if keep.all():
        return frame
    known, key = _selections(frame.layout), keep.tobytes()
    selection = known.get(key)
    if selection is None:
        selection = known.put(key, Selection(frame.layout, np.flatnonzero(keep).tolist()))
    return selection.apply(frame)
