"""Finds the pod of each resource."""

import asyncio
import ipaddress
from collections.abc import Mapping
from functools import partial

from racktel.api import Batch, BoundedCache, Context, Processor, RacktelError, Resource
from racktel.model.attributes import Value

from .cluster import CONNECTION, ClusterView, PodKey
from .settings import K8sAttributesSettings

_POD_IP = "k8s.pod.ip"
_CACHE_BYTES = 16 * 2**20


class _Shared:
    """One view for all instances with the same settings, followed while any of them runs."""

    def __init__(self, settings: K8sAttributesSettings) -> None:
        self.view = ClusterView(settings)
        self.users: list[KubernetesProcessor] = []
        self.task: asyncio.Task[None] | None = None

    def report(self, reason: str, message: str) -> None:
        for user in self.users[:1]:
            user.stats.error(reason, message)


class KubernetesProcessor(Processor[K8sAttributesSettings]):
    """Adds the pod, its owners, node, labels and annotations, from the Kubernetes API.

    Data never waits for the API: what comes from a pod not yet known passes as it is.
    """

    reads_items = False

    def __init__(self, settings: K8sAttributesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._shared = _Shared(settings)
        self._ways = [one.names() for one in settings.pod_association]
        self._version = 0
        self._changed: BoundedCache[tuple[Resource, str], Resource] = BoundedCache(_CACHE_BYTES)

    async def start(self) -> None:
        if self.settings.passthrough:
            return
        for other in self.context.components:
            if isinstance(other, KubernetesProcessor) and other.settings == self.settings:
                self._shared = other._shared if other._shared.task else self._shared
        shared = self._shared
        shared.users.append(self)
        shared.task = shared.task or shared.view.start(partial(shared.report, "kubernetes"))
        if self.settings.wait_for_metadata:
            await self._wait_for_lists()

    async def stop(self) -> None:
        shared = self._shared
        shared.users = [user for user in shared.users if user is not self]
        if (task := shared.task) and not shared.users:
            shared.task = None
            task.cancel()
            await asyncio.wait([task])

    def process(self, batch: Batch) -> Batch:
        view = self._shared.view
        view.forget_deleted()
        if self._version != view.version:
            self._version = view.version
            self._changed.shrink(0)
        address = batch.origin.get("client.address", "").removeprefix("::ffff:")
        return batch.with_parts((self._change(one, address), chunk) for one, chunk in batch.parts)

    async def _wait_for_lists(self) -> None:
        watches = self._shared.view.watches
        try:
            async with asyncio.timeout(self.settings.wait_for_metadata_timeout):
                for watch in watches:
                    await watch.listed.wait()
        except TimeoutError:
            why = next((watch.error for watch in watches if watch.error), "there was no answer")
            raise RacktelError(f"{self.id}: `wait_for_metadata` timed out: {why}") from None

    def _change(self, resource: Resource, address: str) -> Resource:
        if changed := self._changed.get((resource, address)):
            return changed
        given, view = resource.attributes, self._shared.view
        names, values = key = self._key(given, address)
        found = {} if self.settings.passthrough else view.describer.attributes(view.pod(key), given)
        if CONNECTION in names and (self.settings.passthrough or _POD_IP in view.describer.wanted):
            found[_POD_IP] = values[names.index(CONNECTION)]
        found = {name: value for name, value in found.items() if given.get(name) in (None, "")}
        changed = resource.with_attributes({**given, **found}) if found else resource
        return self._changed.put((resource, address), changed, 1000 + 8 * len(changed.fields))

    def _key(self, given: Mapping[str, Value], address: str) -> PodKey:
        def value(name: str) -> str:
            text = address if name == CONNECTION else given.get(name)
            is_usable = isinstance(text, str) and (name != "host.name" or _is_address(text))
            return str(text) if is_usable else ""

        for names in self._ways:
            if all(values := tuple(map(value, names))):
                return names, values
        usual = () if self._ways else (_POD_IP, "ip", CONNECTION, "host.name")
        first = next(filter(None, map(value, usual)), "")
        return ((CONNECTION,), (first,)) if first else ((), ())


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
