"""Views as HTML and as JSON."""

import time
from collections.abc import Mapping
from typing import Any

import jinja2
import msgspec
import numpy as np

from racktel.jobs import units
from racktel.jobs.catalog import METRICS, NUMBERS
from racktel.jobs.events.model import Event
from racktel.jobs.model import Job
from racktel.jobs.portal import address, assets, formats, plots
from racktel.jobs.portal.view import View
from racktel.jobs.reports import doubts, events, guidance
from racktel.jobs.reports.text import as_json

_FORMATS = """
    amount duration ago moment exact_moment label unit_words state_words state_tone exit_words
    transfer_size segment job_link host_link user_link
""".split()

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("racktel.jobs.portal", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {name: getattr(formats, name) for name in _FORMATS}
_environment.filters |= {"counted": units.counted, "drawing": plots.drawing}
_environment.globals |= {"METRICS": METRICS, "NUMBERS": NUMBERS, "address": address}
_environment.globals |= {"doubts": doubts, "guidance": guidance, "assets": assets, "now": time.time}


def html(
    view: View, root: str, query: Mapping[str, str], visitor: str, sign_out: str = ""
) -> bytes:
    """`root` leads from this page to the front page: links are relative, for any proxy prefix."""

    def changed(**changes: object) -> str:
        return address.link(query, **{"page": None, **changes})

    frame = {"root": root, "query": query, "changed": changed}
    frame |= {"visitor": visitor, "sign_out": sign_out}
    given = {**view.data, **view.extra, "plots": view.plots, **frame}
    return _environment.get_template(view.template).render(given).encode(errors="replace")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # Rounded, or a float32's 17 digits would treble the reply. NaN is written as null.
        return value.astype(np.float64).round(4).tolist()
    raise NotImplementedError


def json(view: View) -> bytes:
    def named(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(named, value)]
        if isinstance(value, Job):
            return as_json(value)
        if isinstance(value, Event):
            return events.as_json(value)
        if hasattr(value, "_asdict"):
            return {key: named(part) for key, part in value._asdict().items()}
        return value

    data = {key: named(value) for key, value in view.data.items()}
    return msgspec.json.encode(data, enc_hook=_plain)
