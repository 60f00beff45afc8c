import contextlib
import email
import email.policy

import pytest
from aiosmtpd.controller import Controller

from tests.support import free_port


class MailServer:
    """A real SMTP server. `refusals` has the reply to a recipient, or to DATA."""

    def __init__(self):
        self.port = free_port()
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.mails, self.refusals = [], {}

    @contextlib.contextmanager
    def running(self, **options):
        controller = Controller(self, "127.0.0.1", self.port, ready_timeout=60, **options)
        controller.start()
        try:
            yield self
        finally:
            controller.stop()

    async def handle_RCPT(self, server, session, envelope, address, options):
        envelope.rcpt_tos += [address] * (address not in self.refusals)
        return self.refusals.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        reply = self.refusals.get("DATA", "250 OK")
        if reply in ("250 OK", "hang up"):
            mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
            mail.recipients, mail.text = envelope.rcpt_tos, mail.get_content()
            self.mails.append(mail)
        if reply == "hang up":
            server.transport.abort()
        return reply

    def recipients(self):
        return sorted(address for mail in self.mails for address in mail.recipients)


@pytest.fixture
def smtp():
    with MailServer().running(server_hostname="localhost") as server:
        yield server
