"""The `influxdb` exporter."""

import re
from collections.abc import Iterator
from typing import Literal

from yarl import URL

from racktel.api import (
    Batch,
    ByteSize,
    Context,
    Rejected,
    Secret,
    Settings,
    Signal,
    TryAgain,
    setting,
)
from racktel.exporters.http_push import HttpPushExporter, HttpPushSettings, failure
from racktel.formats.influx.line_protocol import LineWriter, Schema
from racktel.net.compression import compress
from racktel.net.http_client import basic_login, header_values

_WANTS_ORGANISATION = re.compile(rb"provide either orgID or org|\borg(?:anization|ID)? is required")
_DROPPED = re.compile(rb"dropped=(\d{1,9})")


class V1Settings(Settings):
    enabled: bool = setting("Write to `/write` rather than `/api/v2/write`.", default=False)
    db: str = setting("The database. It is created if it is missing.", default="")
    retention_policy: str = setting("Empty is the database's default.", default="")
    username: str = setting("For Basic authentication.", default="")
    password: Secret = setting("For Basic authentication.", default=Secret())


class InfluxdbSettings(HttpPushSettings):
    org: str = setting("InfluxDB 2's organisation. InfluxDB 3 needs none.", default="")
    bucket: str = setting("InfluxDB 2's bucket, or InfluxDB 3's database.", default="")
    token: Secret = setting("InfluxDB 2's API token.", default=Secret())
    v1_compatibility: V1Settings = setting("For InfluxDB 1.", default=V1Settings())
    metrics_schema: Schema = setting(
        "`telegraf` puts Telegraf's series back in its measurements and fields, and gives other "
        "metrics the field `value`. The other two are the Collector's.",
        default="telegraf",
    )
    compression: Literal["gzip", "none"] = setting("Of the body.", default="gzip")
    payload_max_lines: int = setting("The most lines in a request.", default=10_000)
    payload_max_bytes: ByteSize = setting("A request's size before gzip.", default=ByteSize(10**7))

    def check(self) -> None:
        super().check()
        header_values({"token": self.token})
        if self.v1_compatibility.enabled and "db" not in self.write_query():
            raise ValueError("`v1_compatibility` needs `db`")
        if not self.v1_compatibility.enabled and "bucket" not in self.write_query():
            raise ValueError("set `bucket`, or `v1_compatibility: {enabled: true, db: NAME}`")
        if self.payload_max_lines < 1 or self.payload_max_bytes < 1:
            raise ValueError("`payload_max_lines` and `payload_max_bytes` must be above 0")

    def write_query(self) -> dict[str, str]:
        """The endpoint's own parameters, with the settings over them. Times are in nanoseconds."""
        query, v1 = dict(URL(self.endpoint.strip()).query), self.v1_compatibility
        query.pop("precision", None)
        if v1.enabled:
            ours = {"db": v1.db, "rp": v1.retention_policy}
        else:
            ours = {
                "org": self.org,
                "bucket": self.bucket or query.get("bucket") or query.get("db", ""),
            }
            query = {
                k: v for k, v in query.items() if k != "db" and not (k == "orgID" and self.org)
            }
        return {k: v for k, v in (*query.items(), *ours.items()) if v}


class InfluxdbExporter(HttpPushExporter[InfluxdbSettings]):
    """Writes metrics to InfluxDB 1, 2 or 3. `endpoint` is its base URL, or that of its writes."""

    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: InfluxdbSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._writer = LineWriter(settings.metrics_schema)
        given, v1 = URL(settings.endpoint.strip()), settings.v1_compatibility
        self._base = given.with_path(
            re.sub(r"(/api/v[23])?(/write(_lp)?)?/*$", "", given.path, count=1)
        )
        self._login = {}
        if settings.token:
            self._login["Authorization"] = f"Token {settings.token.reveal().strip()}"
        if v1.enabled and v1.username:
            self._login["Authorization"] = basic_login(v1.username, v1.password)
        route = "write" if v1.enabled else "api/v2/write"
        self._url = (self._base / route).with_query(settings.write_query())
        self._write_headers = self._login | {"Content-Type": "text/plain; charset=utf-8"}
        if settings.compression != "none":
            self._write_headers["Content-Encoding"] = settings.compression

    async def send(self, batch: Batch) -> Rejected | None:
        # A point that is written twice replaces itself, so a retry may repeat earlier requests.
        rejections: list[Rejected] = []
        for body in self._bodies(batch, rejections):
            if rejected := await self._write(body):
                rejections.append(rejected)
        if not rejections:
            return None
        return Rejected(sum(one.items for one in rejections), rejections[-1].message)

    def _bodies(self, batch: Batch, rejections: list[Rejected]) -> Iterator[bytes]:
        max_lines, max_bytes = self.settings.payload_max_lines, self.settings.payload_max_bytes
        pieces: list[bytes] = []
        count = size = 0
        for resource, frame in batch.frames():
            text, lost = self._writer.text(resource, frame)
            if lost:
                why = "they are NaN or infinite, or have no name, or too much text"
                rejections.append(Rejected(lost, why))
            whole = text.encode(errors="replace")
            fits = len(whole) <= max_bytes and whole.count(b"\n") <= max_lines
            for piece in [whole] if fits else whole.splitlines(keepends=True):
                more = piece.count(b"\n")
                if size and (size + len(piece) > max_bytes or count + more > max_lines):
                    yield b"".join(pieces)
                    pieces, count, size = [], 0, 0
                pieces.append(piece)
                count, size = count + more, size + len(piece)
        if size:
            yield b"".join(pieces)

    async def _write(self, lines: bytes) -> Rejected | None:
        body = compress(self.settings.compression, lines)
        reply = await self.post(self._url, self._write_headers, body)
        if b"database not found" in reply.body and self.settings.v1_compatibility.enabled:
            await self._create_database()
            reply = await self.post(self._url, self._write_headers, body)
        if 200 <= reply.status < 300:
            return None
        error = failure(reply)
        if b"partial write" in reply.body:  # the other lines were stored
            dropped = _DROPPED.search(reply.body)
            unparsed = reply.body.count(b"unable to parse") + reply.body.count(b'"line_number"')
            return Rejected(max(1, unparsed + int(dropped[1] if dropped else 0)), str(error))
        # The data can wait until someone mends the setting or creates the bucket.
        if reply.status == 400 and _WANTS_ORGANISATION.search(reply.body):
            raise TryAgain(f"{error}; InfluxDB 2 needs `org`, or `?org=` in `endpoint`")
        if reply.status == 404:
            raise TryAgain(
                f"{error}; check `endpoint`, and `org` and `bucket` or `v1_compatibility`"
            )
        raise error

    async def _create_database(self) -> None:
        name = self._url.query["db"]
        quoted = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        login = {k: v for k, v in self._url.query.items() if k in ("u", "p")}
        url = (self._base / "query").with_query(**login, q=f'CREATE DATABASE "{quoted}"')
        reply = await self.post(url, self._login, b"")
        if reply.status != 200 or b'"error"' in reply.body:
            raise TryAgain(
                f"the database `{name}` is missing, and creating it gave {failure(reply)}"
            )
        self.log.info("created the database %s", name)
