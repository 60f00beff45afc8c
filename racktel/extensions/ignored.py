"""Extensions of the Go Collector that mean nothing here."""

from racktel.api import Extension, Settings


class Ignored(Extension[Settings]):
    """Accepted with any keys so that a Collector's file runs unchanged. It does nothing."""

    takes_any_keys = True

    async def start(self) -> None:
        self.log.info("ignored: it inspects the Go Collector; see `racktel status` instead")
