"""The `nop` receiver."""

from racktel.api import Receiver, Settings


class NopReceiver(Receiver[Settings]):
    """Receives nothing. It completes a pipeline that has no source yet."""
