"""Taking some of a frame's series, when the choice is made afresh for each frame."""

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.model.layout import Frame, PerLayout, Selection
from racktel.model.varying import Varying, selected, steady_frame

_SELECTIONS_PER_LAYOUT = 8

_selections: PerLayout[BoundedCache[bytes, Selection]] = PerLayout(
    lambda _: BoundedCache(_SELECTIONS_PER_LAYOUT)
)


def subset(frame: Frame, keep: NDArray[np.bool_]) -> Frame:
    """A choice that repeats gives the same layout, so later stages keep their compiled work."""
    return frame if keep.all() else _selection(frame, keep).apply(frame)


def subset_with_rests(chunk: Frame | Varying, keep: NDArray[np.bool_]) -> Frame | Varying:
    return chunk if keep.all() else selected(chunk, _selection(steady_frame(chunk), keep))


def _selection(frame: Frame, keep: NDArray[np.bool_]) -> Selection:
    known, key = _selections(frame.layout), keep.tobytes()
    return known.get(key) or known.put(key, Selection(frame.layout, np.flatnonzero(keep).tolist()))
