"""Which segments belong to a process, and which job the agent files it under."""

import re

from .segments import Segment, Segments
from .tree import MAX_DEPTH, Path

MAX_LINKED_SEGMENTS = 2048

# A process's own segment first, then the others, each with its path below the first one's root.
Family = list[tuple[Path, Segment]]

_POOL = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def follow_links(segments: Segments, root: Segment, max_nodes: int) -> Family:
    found: Family = [((), root)]
    seen = {root.key}
    for prefix, segment in found:  # grows as links are followed
        for directory, key in segment.links:
            if key in seen or len(prefix) > MAX_DEPTH or len(found) > MAX_LINKED_SEGMENTS:
                continue
            seen.add(key)
            listed = segments.by_key.get(key)
            # A key that another process made is a reused or colliding one, not this one's pool.
            if listed and listed.creator_pid == root.listed.creator_pid:
                if linked := segments.open(listed, max_nodes):
                    found.append(((*prefix, *directory, linked.root_name), linked))
    return found


def add_removed(segments: Segments, family: Family, earlier: Family) -> None:
    """Removal clears a segment's link, but its values still count, and may still rise."""
    root, paths = family[0][1], {path for path, _ in family}
    for path, segment in earlier:
        if path not in paths:
            listed = segments.listed.get(segment.listed.identity)
            if listed and (not listed.key or segment.is_deleted) and segments.open(listed):
                family.append((path, segment))
                paths.add(path)
    if root.is_deleted and not earlier:  # pruned before we first saw it
        for listed in segments.listed.values():
            if listed.key or listed.creator_pid != root.listed.creator_pid:
                continue
            pool = segments.open(listed) if listed.size < root.listed.size else None
            if pool and _POOL.fullmatch(pool.root_name) and ("pool", pool.root_name) not in paths:
                family.append((("pool", pool.root_name), pool))
                paths.add(family[-1][0])


def jobs_by_key(segments: Segments, agent_key: int) -> dict[int, list[str]]:
    """The jobs that link to each key, oldest first. After a reuse of the pid there are several."""
    agent, found = segments.open_key(agent_key), []
    for directories, job_key in agent.links if agent else ():
        if job := segments.open_key(job_key):
            # A job id with slashes is split into directories above its link.
            name = job.root_name
            found.append((name if "/" in name else "/".join((*directories, name)), job))
    jobs: dict[int, list[str]] = {}
    for job_id, job in sorted(found, key=lambda pair: pair[1].listed.changed_at):
        for _, key in job.links:
            jobs.setdefault(key, []).append(job_id)
    return jobs
