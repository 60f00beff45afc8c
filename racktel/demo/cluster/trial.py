"""One simulated site, from its jobs to its score."""

import zlib
from pathlib import Path

import msgspec

from racktel.api import Batch, Signal, write_atomically
from racktel.demo.cluster.cutting import cut_up
from racktel.demo.cluster.feeding import feed
from racktel.demo.cluster.node_trial import feed_directly, node_cases
from racktel.demo.cluster.playing import Delivery, play
from racktel.demo.cluster.score import Score, score_site
from racktel.demo.cluster.score_causes import cause_cases
from racktel.demo.cluster.world.fleet import make_fleet
from racktel.demo.cluster.world.model import Site
from racktel.demo.cluster.world.scheduler import make_site
from racktel.demo.cluster.world.troubled import make_troubled_site
from racktel.jobs.store import JobStore

JOBS_A_SITE = 40
_START = 1_767_225_600  # 2026-01-01


def try_site(
    folder: Path,
    seed: int,
    number: int,
    jobs: int = JOBS_A_SITE,
    longest: float = 1440,
    replay: bool = False,
    cuts: bool = False,
) -> Score:
    """Leaves its job store in `folder`. Job ids begin at 10,000 * (`number` + 1)."""
    site = make_site(seed, number, jobs, _START, longest)
    path = folder / f"simulated-{seed}-{number}.db"
    path.unlink(missing_ok=True)
    recording = folder / f"sent-{seed}-{number}-{jobs}-{longest:g}-{_edition()}.msgpack"
    with JobStore(str(path)) as store:
        sent = _replayed(site, recording) if replay else play(site)
        feed(store, site, cut_up(sent, site.seed) if cuts else sent)
        return score_site(store, site)


def try_troubled_site(folder: Path, seed: int, number: int, replay: bool = False) -> Score:
    """Leaves its job store in `folder`."""
    troubled, score = make_troubled_site(seed, number, _START), Score()
    path, site = folder / f"troubled-{seed}-{number}.db", troubled.site
    path.unlink(missing_ok=True)
    recording = folder / f"sent-troubled-{seed}-{number}-{_edition()}.msgpack"
    with JobStore(str(path)) as store:
        feed(store, site, _replayed(site, recording) if replay else play(site))
        for case in cause_cases(store, troubled):
            score.note(*case)
    return score


def try_fleet(
    folder: Path, seed: int, number: int, replay: bool = False, direct: bool = False
) -> Score:
    """Leaves its job store in `folder`."""
    fleet, score = make_fleet(seed, number, _START, has_events=not direct), Score()
    path, site = folder / f"fleet-{seed}-{number}.db", fleet.site
    path.unlink(missing_ok=True)
    recording = folder / f"sent-fleet-{seed}-{number}-{_edition()}.msgpack"
    with JobStore(str(path)) as store:
        if direct:
            feed_directly(store, site)
        else:
            feed(store, site, _replayed(site, recording) if replay else play(site))
        for case in node_cases(store, fleet):
            score.note(*case)
    return score


def _edition() -> str:
    """Changes with the simulated world, whose older recordings would not fit the books."""
    sources = sorted(Path(__file__).parent.glob("world/*.py"))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


def _replayed(site: Site, recording: Path) -> list[Delivery]:
    if not recording.exists():
        sent = [(moment, batch.signal, batch.encode()) for moment, batch in play(site)]
        write_atomically(recording, msgspec.msgpack.encode(sent))
    sent = msgspec.msgpack.decode(recording.read_bytes(), type=list[tuple[float, Signal, bytes]])
    return [Delivery(moment, Batch.decode(signal, body)) for moment, signal, body in sent]
