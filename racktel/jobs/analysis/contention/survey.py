"""When a file system was slow, and whom that slowed. It is a pure function of all jobs' uses.

Each job is held against its own usual latency, since programs differ more than days do. A job
whose own load rose may only be waiting behind itself, so it takes bystanders to show a slowdown.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.contention.blame import Blame, Spell, User, blame
from racktel.jobs.analysis.contention.model import ContentionSettings, Involvement
from racktel.jobs.analysis.contention.use import (
    CLIENT,
    COUNTED,
    OWN,
    SERVICES,
    STEP,
    FileSystemUse,
    UseRow,
    latencies,
    mean_of,
)
from racktel.jobs.events.model import Event
from racktel.jobs.file_systems import Slowdown
from racktel.jobs.stretches import Floats, rows_of

_LONGEST_LULL = 2  # steps within one slowdown
_STEADY = 2.0  # up to this many times its usual load
_LEAST_OUTSIDE = 3  # steps of a run, to compare a slowdown with
_AROUND = 60  # steps on each side that are compared
# A victim's work or its requests fell to these shares. On a shared node it may not be the one that
# waits, so more is asked.
_SLOWED_WORK, _SLOWED_REQUESTS, _SLOWED_BESIDE_OTHERS = 0.8, 0.5, 0.7
_MOSTLY_WAITING = 0.5


class RunUse(NamedTuple):
    key: int
    owner: str
    use: FileSystemUse
    simulated: bool = False


class Surveyed(NamedTuple):
    slowdown: Slowdown  # without its lists of jobs
    involved: dict[int, Involvement]  # by the runs' keys


class _Harm(NamedTuple):
    service: str
    latency: float
    usual: float
    speed: float | None


def survey(
    runs: Sequence[RunUse],
    events: Sequence[Event],
    window: tuple[float, float],
    wanted: tuple[float, float],
    settings: ContentionSettings,
) -> Iterator[Surveyed]:
    """The slowdowns that begin within `wanted`, by what is known of the wider `window`."""
    times = np.arange(window[0], window[1] + STEP / 2, STEP)
    users = [user for run in runs if (user := _placed(run, times))]
    if len(users) < 2:
        return
    usual = _usual_latency(users)
    is_slow, is_watched, witnesses = _slow_steps(users, usual, len(times) - 1, settings)
    for first, end in _spells(is_slow):
        if (end - first) * STEP < settings.shortest or not wanted[0] <= times[first] < wanted[1]:
            continue
        seen = [
            (user, s) for user, steps in witnesses if (s := steps[user.within(first, end)].sum())
        ]
        blur = float(np.median([user.use.resolution for user, _ in seen]))
        rises = np.array([_rise(user, first, end) for user, _ in seen])
        typical = np.nan_to_num(mean_of(np.log(rises.T.clip(min=1)), np.ones(len(seen))))
        service = int(typical.argmax())
        slowed = typical >= np.log(settings.rise) / 2
        spell = Spell(times, first, end, blur, is_watched & ~is_slow, (*slowed.tolist(),))
        found = blame(users, spell, events, settings)
        own = [user for user, _ in seen], service, usual
        yield _surveyed(users, spell, found, *own, settings, any(run.simulated for run in runs))


def _placed(run: RunUse, times: Floats) -> User | None:
    use, middles = run.use, times[:-1] + STEP / 2
    first, end = middles.searchsorted(use.edges[[0, -1]]).tolist()
    if first >= end:
        return None
    steps = use.edges.searchsorted(middles[first:end], "right") - 1
    return User(run.key, run.owner, use, first, use.values[:, steps])


def _usual_latency(users: Sequence[User]) -> Floats:
    """The file system's, for each service: the median of its jobs', by their time."""
    every = np.array([user.use.usual_latency for user in users])
    lengths = np.array([user.values.shape[1] for user in users])
    known = ((own[np.isfinite(own)], lengths[np.isfinite(own)]) for own in every.T)
    return np.array([np.median(np.repeat(*one)) if len(one[0]) else np.nan for one in known])


def _slow_steps(
    users: Sequence[User], usual: Floats, count: int, settings: ContentionSettings
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], list[tuple[User, NDArray[np.bool_]]]]:
    """When it was slow; when any bystander could have told; and when each bystander did."""
    # Jobs on one node share its client and its link, and so have one voice.
    voices: dict[str, NDArray[np.bool_]] = {}
    witnesses = []
    for user in users:
        own = np.array(user.use.usual_latency)
        rise = latencies(user.values) / own[:, None]
        is_high = (rise >= settings.rise).any(axis=0)
        load, usual_load = user.values[CLIENT], np.array(user.use.usual_load)[:, None]
        growth = load / usual_load.clip(min=0.1)
        # Larger requests take longer, too.
        is_pushing = (growth > _STEADY).any(axis=0) | (growth[2] > _STEADY * growth[1])
        is_able = np.isfinite(rise).any(axis=0) & ~is_pushing
        if (own >= settings.rise * usual).any():  # it may never have seen the file system well
            is_able &= is_high
        voice = voices.setdefault(user.use.host, np.zeros((3, count), np.bool_))
        voice[:, user.steps] |= np.array([is_high, is_high & is_able, is_able])
        if (is_high & is_able).any():
            witnesses.append((user, is_high & is_able))
    high, telling, able = np.sum([*voices.values()], axis=0)
    is_borne_out = (telling >= 2) | ((telling == 1) & (able == 1) & (high >= 2))
    return is_borne_out & (telling >= settings.witness_share * able), able > 0, witnesses


def _spells(is_slow: NDArray[np.bool_]) -> list[list[int]]:
    found: list[list[int]] = []
    for first, end in rows_of(is_slow):
        if found and first - found[-1][1] <= _LONGEST_LULL:
            found[-1][1] = end
        else:
            found.append([first, end])
    return found


def _mean(user: User, steps: NDArray[np.bool_]) -> Floats:
    return mean_of(user.values, steps)


def _rise(user: User, first: int, end: int) -> Floats:
    rise: Floats = latencies(_mean(user, user.within(first, end))) / user.use.usual_latency
    return rise


def _harm(user: User, spell: Spell, usual: Floats, settings: ContentionSettings) -> _Harm | None:
    """None if it did not suffer."""
    inside = user.within(*spell.core)
    if inside.sum() < 2:
        return None
    margin = spell.margin + int(user.use.resolution // STEP)
    outside = user.within(spell.first - _AROUND, spell.end + _AROUND)
    outside &= ~user.within(spell.first - margin, spell.end + margin)
    during = _mean(user, inside)
    is_compared = outside.sum() >= _LEAST_OUTSIDE
    reference = np.array(user.use.usual_latency) if is_compared else usual
    rise = np.nan_to_num(latencies(during) / reference)
    if rise.max() < settings.rise or not during[UseRow.MOST_WAIT] >= settings.least_waiting:
        return None
    service = int(rise.argmax())
    seen = float(latencies(during)[service]), float(reference[service])
    harm = _Harm(SERVICES[service], *seen, None)
    is_alone = bool(np.isfinite(during[CLIENT]).any()) and np.allclose(
        np.nan_to_num(during[OWN]), np.nan_to_num(during[CLIENT]), rtol=0.3
    )
    if not is_compared:
        return harm if is_alone and during[UseRow.MOST_WAIT] >= _MOSTLY_WAITING else None
    sides = [outside & user.within(0, spell.first), outside & ~user.within(0, spell.first)]
    others = np.array([_typical(user, side) for side in sides if side.any()])
    # A job that hung by itself does not take up its work when the file system recovers.
    level = np.fmax.reduce(others) if is_alone else np.fmin.reduce(others)
    work = during[UseRow.WORK] / level[UseRow.WORK]
    if work <= (_SLOWED_WORK if is_alone else _SLOWED_BESIDE_OTHERS):
        return harm._replace(speed=float(work))
    # A rank that waits in MPI keeps its core busy, so the CPUs need not show it.
    requests = (during[COUNTED] / np.fmin.reduce(others)[COUNTED])[service]
    is_held_up = is_alone and requests <= _SLOWED_REQUESTS
    return harm._replace(speed=float(requests)) if is_held_up else None


def _typical(user: User, steps: NDArray[np.bool_]) -> Floats:
    known = (row[np.isfinite(row)] for row in user.values[:, steps])
    return np.array([np.median(row) if len(row) else np.nan for row in known])


def _surveyed(
    users: Sequence[User],
    spell: Spell,
    found: Blame,
    witnesses: Sequence[User],
    service: int,
    usual: Floats,
    settings: ContentionSettings,
    simulated: bool,
) -> Surveyed:
    name = users[0].use.file_system
    others = (user for user in users if user.key not in found.loads)
    harms = {u.key: harm for u in others if (harm := _harm(u, spell, usual, settings))}
    pairs = np.array(
        [
            (latencies(_mean(user, user.within(*spell.core)))[service], own)
            for user in witnesses
            if np.isfinite(own := user.use.usual_latency[service])
        ]
    )
    latency, usual_latency = np.nan_to_num(np.nanmedian(pairs, axis=0)).tolist()
    if found.loads and not harms:  # a job that harmed nobody is not named
        found = Blame(evidence="No job is known to have been slowed by it.")
    when = name, spell.since, spell.until, spell.blur
    why = found.cause, found.evidence
    involved = {
        key: Involvement(*when, harm.service, harm.latency, harm.usual, *why, speed=harm.speed)
        for key, harm in harms.items()
    }
    for key, load in found.loads.items():
        involved[key] = Involvement(
            *when, SERVICES[service], latency, usual_latency, *why, True, None, load, len(harms)
        )
    host, part = (found.event.host, found.event.part) if found.event else ("", "")
    about = spell.since, spell.until, SERVICES[service], latency, usual_latency, *why, len(harms)
    return Surveyed(Slowdown(name, "", *about, host, part, simulated=simulated), involved)
