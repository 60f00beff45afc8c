"""Tells systemd how the service is doing. Outside systemd it does nothing."""

import asyncio
import logging
import os
import socket
import time

_log = logging.getLogger("racktel")


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, so that child processes do not speak for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        limit = os.environ.pop("WATCHDOG_USEC", "")
        ours = os.environ.pop("WATCHDOG_PID", "") in ("", str(os.getpid()))
        self._watchdog_seconds = int(limit) / 1e6 if ours and limit.isdecimal() else 0

    def notify(self, *lines: str) -> None:
        if not self._address:
            return
        message = "\n".join(line.replace("\n", " ") for line in lines).encode(errors="replace")
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message, socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            _log.warning("cannot notify systemd: %s", error)

    def reloading(self) -> None:
        self.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    async def feed_watchdog(self) -> None:
        """On the event loop, so that a stuck loop is noticed."""
        while self._watchdog_seconds:
            self.notify("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
