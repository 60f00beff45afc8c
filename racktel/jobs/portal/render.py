"""Views as HTML and as JSON."""

import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import resources
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
import numpy as np

from racktel.jobs.catalog import METRICS, NUMBERS
from racktel.jobs.model import Job
from racktel.jobs.portal import plots
from racktel.jobs.portal.search import PAGE_SIZE
from racktel.jobs.portal.views import View
from racktel.jobs.reports import doubts
from racktel.jobs.reports.text import as_json
from racktel.jobs.units import with_unit

STYLE = resources.files(__package__).joinpath("style.css").read_bytes()


def _amount(value: float | None, unit: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "–"
    return f"{value:.0f}%" if unit == "%" and value >= 1 else with_unit(value, unit)


def _duration(seconds: float | None) -> str:
    return _amount(seconds, "s")


def _moment(seconds: float | None) -> str:
    try:
        return "–" if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"
    except (ValueError, OverflowError, OSError):  # one job's wild time must not cost the list
        return "–"


def _job_link(job: Job) -> str:
    return f"job/{quote(job.id, safe='')}?run={job.key}"


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("racktel.jobs.portal", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {"amount": _amount, "duration": _duration, "moment": _moment}
_environment.filters |= {"job_link": _job_link, "segment": lambda text: quote(text, safe="")}
_environment.filters |= {"plot": plots.plot, "bars": plots.bars}
_environment.globals |= {"METRICS": METRICS, "NUMBERS": NUMBERS, "PAGE_SIZE": PAGE_SIZE}
_environment.globals |= {"doubts": doubts}
_environment.globals |= {"WIDTH": plots.WIDTH, "HEIGHT": plots.HEIGHT, "now": time.time}


def html(view: View, root: str, query: Mapping[str, str], visitor: str) -> bytes:
    """`root` leads from this page to the front page: links are relative, for any proxy prefix."""

    def changed(**changes: object) -> str:
        merged = {**query, "page": "", **changes}
        return "?" + urlencode({key: value for key, value in merged.items() if value})

    template = _environment.get_template(view.template)
    page = template.render(view.data, root=root, query=query, visitor=visitor, changed=changed)
    return page.encode(errors="replace")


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
        return value._asdict() if hasattr(value, "_asdict") else value

    data = {key: named(value) for key, value in view.data.items()}
    return msgspec.json.encode(data, enc_hook=_plain)
