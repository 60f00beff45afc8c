"""A node tier's real receivers and `job_labels`, polled by hand on a simulated node's files."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from racktel.api import Batch, Metric, Readings, Resource, Source, SourceSettings
from racktel.demo.cluster.trouble_sources import EventWatch
from racktel.jobs.node.facts import facts_from
from racktel.jobs.node.machine import boot_id, node_cpu_seconds
from racktel.jobs.node.notes import Note, write_note
from racktel.model.resource import CLUSTER, SIMULATED
from racktel.processors.job_labels import JobLabelsProcessor
from racktel.system import registry
from racktel.testing import Recorder, build

if TYPE_CHECKING:
    from receivers.jobs.source import JobsSource

_POWER = Metric.gauge("redfish_power_powercontrol_power_consumed_watts")


class SimulatedBmc(Source[SourceSettings]):
    """Reports what the `redfish` receiver would."""

    watts: Callable[[], float]

    async def collect(self, readings: Readings) -> None:
        readings.add(_POWER, round(self.watts()), member_id="0", name="Simulated server")


def _receiver(name: str, settings: dict[str, Any]) -> Any:
    return build(registry.load("receivers", name), settings, name)


def run_hook(root: str, kind: str, variables: dict[str, str]) -> None:
    top, job = Path(root), variables["SLURM_JOB_ID"]
    note = Note(kind, job, time.time(), boot_id(top), node_cpu_seconds(top), facts_from(variables))
    write_note(top / "state/notes", note)


class NodeCollector(Recorder):
    """One life of the collector. `send` gets each labelled batch."""

    def __init__(
        self,
        root: str,
        interval: int,
        cluster: str,
        has_gpus: bool,
        watts: Callable[[], float] | None,
        send: Callable[[Batch], None],
        more: Iterable[Source[Any]] = (),
        has_events: bool = False,
    ) -> None:
        super().__init__()
        self._send = send
        self._extra: dict[str, str | bool] = {SIMULATED: True}
        self._extra |= {CLUSTER: cluster} if cluster else {}
        self._named: dict[Resource, Resource] = {}
        common = {"root_path": root, "collection_interval": f"{interval}s"}
        state = {"hook_directory": f"{root}/state/notes", "state_file": f"{root}/state/jobs.json"}
        host = {"parts": ["cpu", "mem", "net", "diskio", "load"], "slow_interval": "24h"}
        parts = ["rapl", "lustre", "nfs", "infiniband", "cpufreq", "cpuinfo", "throttle"]
        hpc = {"parts": parts, "discovery_interval": "24h"}
        self.jobs: JobsSource = _receiver("jobs", common | state)
        self.jobs.is_running = True
        self._sources: list[Source[Any]] = [
            self.jobs,
            _receiver("host", common | host | {"per_cpu": False, "protocol_stats": False}),
            _receiver("hpc", common | hpc),
        ]
        if has_gpus:  # any library will do, since `pynvml` itself is simulated
            gpu = {"library": "libc.so.6", "processes": False}
            self._sources.append(_receiver("nvidia", common | gpu))
        if watts:
            polled = {"collection_interval": f"{interval}s"}
            self._sources.append(bmc := build(SimulatedBmc, polled, "redfish"))
            bmc.watts = watts
        self._sources += more
        self.events = EventWatch(root, self) if has_events else None
        self._labels = build(JobLabelsProcessor)
        for component in self._labels, *self._sources:
            component.context.components, component.context.outlet = self._sources, self
        self._labels.validate()

    def offer(self, batch: Batch) -> None:
        parts = self._labels.process(batch).parts
        self._send(batch.with_parts([(self._name(resource), chunk) for resource, chunk in parts]))

    def _name(self, resource: Resource) -> Resource:
        if resource not in self._named:
            self._named[resource] = Resource.of({**resource.attributes, **self._extra})
        return self._named[resource]

    async def poll(self, everything: bool) -> None:
        """Only the `jobs` receiver is woken by a hook or a cgroup."""
        for source in self._sources if everything else [self.jobs]:
            self.offer(batch := await source.poll_now())
            if self.events:
                self.events.see_poll(source, batch)
            if errors := [poller.error for poller in source.pollers.values() if poller.error]:
                raise RuntimeError(f"{source.id} failed on a simulated node: {errors[0]}")
        await self.jobs.follow_change()
        if self.events:
            await self.events.receiver.send_news()

    async def end(self, in_order: bool) -> None:
        """Unless `in_order`, it has no time to save its state."""
        self.jobs.is_running = in_order
        for source in self._sources:
            await source.close()
