"""Log batches as plain values."""

import asyncio
from types import SimpleNamespace

from racktel.model.attributes import value_of


def records(component):
    """What a component from `racktel.testing.build` has handed on."""
    return [
        SimpleNamespace(
            resource={pair.key: value_of(pair.value) for pair in entry.resource.attributes},
            attributes={pair.key: value_of(pair.value) for pair in record.attributes},
            body=value_of(record.body),
            time_ns=record.time_unix_nano,
            severity=(record.severity_number, record.severity_text),
        )
        for batch in component.context.outlet.batches
        if batch.signal == "logs"
        for entry in batch.message().resource_logs
        for scope in entry.scope_logs
        for record in scope.log_records
    ]


async def until(check, seconds=60):
    async with asyncio.timeout(seconds):
        while not check():
            await asyncio.sleep(0.01)
