"""Finds clients and engines, and the linked segments that belong to each."""

from collections.abc import Iterator
from dataclasses import dataclass

from racktel.shm.format import AGENT_INDEX, AGENT_KEY, ENGINE_KEY, MAX_PID

from .segments import MAX_CLIENT_NODES, MAX_ENGINE_NODES, Problem, Segment, Segments
from .tree import MAX_DEPTH, Path

MAX_LINKED_SEGMENTS = 2048
MAX_CLIENT_METRICS = 20_000
MAX_ENGINE_METRICS = 500_000


@dataclass(slots=True)
class Process:
    """A client (`number` is its pid) or an engine (`number` is its index)."""

    is_engine: bool
    number: int
    job: str | None
    # Its own segment first, then the linked ones, each with its path below the first one's root.
    segments: list[tuple[Path, Segment]]


def discover(segments: Segments, key_offset: int, problem: Problem) -> Iterator[Process]:
    def number(key: int) -> int:
        return (key - key_offset) % 2**32

    jobs = _jobs_by_key(segments, (AGENT_KEY + key_offset) % 2**32)
    candidates = [
        key
        for key in segments.listed
        if 0 < number(key) <= MAX_PID or 0 <= number(key) - ENGINE_KEY < AGENT_INDEX
    ]
    # Cheapest first, so that trees built to be slow use up the time for parsing last.
    for key in sorted(candidates, key=lambda key: (segments.cost(key) > 0.02, key)):
        is_engine = number(key) >= ENGINE_KEY
        own = number(key) - ENGINE_KEY * is_engine
        max_nodes = MAX_ENGINE_NODES if is_engine else MAX_CLIENT_NODES
        root = segments.open(key, max_nodes)
        if root is None or root.root_name != (f"ID: {own}" if is_engine else str(own)):
            continue
        linked = _follow_links(segments, root, max_nodes)
        metrics = sum(len(segment.leaves.items) for _, segment in linked)
        limit = MAX_ENGINE_METRICS if is_engine else MAX_CLIENT_METRICS
        if len(linked) > MAX_LINKED_SEGMENTS or metrics > limit:
            too_many = f"over {MAX_LINKED_SEGMENTS:,} segments or {limit:,} metrics"
            problem("malformed_segment", f"skipping segment 0x{key:08x}: it links to {too_many}")
            continue
        yield Process(is_engine, own, jobs.get(key, root.job), linked)


def _follow_links(segments: Segments, root: Segment, max_nodes: int) -> list[tuple[Path, Segment]]:
    found: list[tuple[Path, Segment]] = [((), root)]
    seen = {root.listed.key}
    for prefix, segment in found:  # grows as links are followed
        for directory, key in segment.links:
            if key in seen or len(prefix) > MAX_DEPTH or len(found) > MAX_LINKED_SEGMENTS:
                continue
            seen.add(key)
            if linked := segments.open(key, max_nodes):
                found.append(((*prefix, *directory, linked.root_name), linked))
    return found


def _jobs_by_key(segments: Segments, agent_key: int) -> dict[int, str]:
    """The agent's root links to a segment for each job, which links to its processes."""
    agent, jobs = segments.open(agent_key), {}
    for directories, job_key in agent.links if agent else ():
        if job := segments.open(job_key):
            # A job id with slashes is split into directories above its link.
            name = job.root_name
            job_id = name if "/" in name else "/".join((*directories, name))
            jobs.update({key: job_id for _, key in job.links})
    return jobs
