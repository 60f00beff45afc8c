"""Turns discovered processes into frames. Alike processes share layouts and array steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from racktel.api import Frame, Resource
from racktel.model import resource as keys
from racktel.model.attributes import Value
from racktel.model.template import Indices, Words

from .names import Version, name_of
from .plan import ExportedLeaf, ExportPlan
from .process import Process, Shape
from .segments import Problem

_NO_RANK = 2**32 - 1


class _Group(NamedTuple):
    """The metrics of one thread, or those of the process as a whole."""

    thread: str
    plan: ExportPlan
    words: Indices | slice  # into the process's words


@dataclass
class _Binding:
    """How one process is exported, for as long as its trees stay the same."""

    shape: Shape
    groups: list[_Group]
    identity: tuple[str | None, str | None, int | None] = ("", None, None)
    resources: list[Resource] | None = None


class FrameMaker:
    def __init__(self, version: Version, attributes: Mapping[str, Value]) -> None:
        self._version: Version = version
        self._attributes = attributes
        # Only while in use: a client caught while it registers has a shape that never comes again.
        self._plans: WeakValueDictionary[tuple[ExportedLeaf, ...], ExportPlan] = (
            WeakValueDictionary()
        )
        self._bindings: dict[Process, _Binding] = {}

    def frames(
        self, processes: list[Process], time_ns: int, problem: Problem
    ) -> Iterator[tuple[Resource, Frame]]:
        rows: dict[ExportPlan, list[tuple[Resource, int, Words]]] = {}
        known, self._bindings = self._bindings, {}
        for process in processes:
            binding = known.get(process)
            if binding is None or binding.shape != process.shape:
                binding = self._bind(process.shape, process.is_engine, problem)
            self._bindings[process] = binding
            words, start_ns = process.words, process.start_ns(time_ns)
            rank = process.mark("rank") if process.is_engine else None
            resources = self._resources(process, binding, rank)
            for group, resource in zip(binding.groups, resources, strict=True):
                rows.setdefault(group.plan, []).append((resource, start_ns, words[group.words]))
        for plan, members in rows.items():
            filled = plan.fill(
                np.concatenate([one[2] for one in members]).reshape(len(members), -1)
            )
            layout = plan.layout
            has_too_big = (filled.max(axis=0)[layout.signed_cells] >> np.uint64(63)).any()
            make = layout.unsigned_frame if has_too_big else layout.frame
            for (resource, start_ns, _), cells in zip(members, filled, strict=True):
                yield resource, make(cells, time_ns, start_ns)

    def _bind(self, shape: Shape, is_engine: bool, problem: Problem) -> _Binding:
        threads: dict[str, tuple[list[ExportedLeaf], list[int]]] = {}
        word = 0
        for prefix, leaves in shape:
            for leaf in leaves.items:
                path = prefix + leaf.path
                name, labels, thread = name_of(path, is_engine, self._version)
                members, words = threads.setdefault(thread, ([], []))
                members.append(ExportedLeaf(name, labels, leaf._replace(path=())))
                words += range(word, word + leaf.words)
                word += leaf.words
        groups = []
        for thread, (members, words) in threads.items():
            key = tuple(members)
            plan = self._plans.get(key)
            if plan is None:
                plan = self._plans[key] = ExportPlan(key, self._version)
            if plan.clashes:
                problem("duplicate", f"{plan.clashes} series have the name and labels of another")
            is_run = words[-1] - words[0] + 1 == len(words)  # a slice needs no copy
            own = slice(words[0], words[-1] + 1) if is_run else np.array(words, np.intp)
            groups.append(_Group(thread, plan, own))
        return _Binding(shape, groups)

    def _resources(self, process: Process, binding: _Binding, rank: int | None) -> list[Resource]:
        identity = process.job, process.daos_job, rank
        if binding.resources is None or binding.identity != identity:
            binding.identity = identity
            binding.resources = [self._resource(process, g.thread, rank) for g in binding.groups]
        return binding.resources

    def _resource(self, process: Process, thread: str, rank: int | None) -> Resource:
        attributes = dict(self._attributes)
        attributes[keys.INSTANCE] = "/".join(
            filter(None, (str(attributes[keys.INSTANCE]), process.instance, thread))
        )
        if process.is_engine:
            if rank is not None and rank < _NO_RANK:
                attributes[keys.DAOS_RANK] = rank
            return Resource.of(attributes)
        attributes[keys.PID] = process.number
        if thread:
            is_plain = str(int(thread)) == thread and int(thread) < 2**63
            attributes[keys.TID] = int(thread) if is_plain else thread
        if process.daos_job and process.daos_job != process.job:
            attributes[keys.DAOS_JOB] = process.daos_job
        if process.job:
            attributes[keys.JOB] = process.job
            if self._version == "2.6":  # whose label for it is `job`, which is the service's name
                attributes[keys.SERVICE] = process.job
        return Resource.of(attributes)
