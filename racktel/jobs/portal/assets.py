"""The style sheet and the scripts, plotly.js among them, ready to be served."""

import base64
import gzip
import hashlib
import re
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import NamedTuple

LIBRARY = "plotly.min.js"
TYPES = {
    "style.css": "text/css",
    "follow.js": "text/javascript",
    "plots.js": "text/javascript",
    "sign-out.js": "text/javascript",
    LIBRARY: "text/javascript",
}
# plotly.js adds an empty <style>, and fills it through the CSS object model.
_EMPTY_STYLE = base64.b64encode(hashlib.sha256(b"").digest()).decode()
POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_EMPTY_STYLE}'; "
    "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)


class Asset(NamedTuple):
    version: str
    unused_styles: str  # ids of style sheets that it adds unless it finds them, such as for maps


def content(name: str) -> bytes:
    if name == LIBRARY:  # found without importing the package, of which nothing else is used
        path = metadata.distribution("plotly").locate_file(f"plotly/package_data/{LIBRARY}")
        return Path(str(path)).read_bytes()
    return resources.files(__package__).joinpath("static", name).read_bytes()


@cache
def asset(name: str) -> Asset:
    data = content(name)
    styles = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', data)
    return Asset(hashlib.sha256(data).hexdigest()[:12], b" ".join(styles).decode())


@cache
def compressed(name: str) -> bytes:
    return gzip.compress(content(name), 6, mtime=0)


def link(name: str) -> str:
    """It changes with the content, so that browsers may keep the file for good."""
    return f"static/{name}?v={asset(name).version}"
