"""A glance finds the senders that a message was written with. All data is simulated."""

import gzip
import random

import pytest
import zstandard

from racktel.brokers.reading import (
    sections_of_lines,
    sections_of_otlp,
    senders_of_lines,
    senders_of_otlp,
)
from racktel.errors import BadData
from racktel.model.signal import Signal
from tests.neighbours import requests as otlp

_LIMIT = 20 * 2**20
packings = pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])


def _authors(steps):
    return {author for _, author in filter(None, steps)}


@packings
def test_every_resource_is_found_wherever_it_stands(pack):
    rng, body = random.Random(1), b""
    for number in range(300):
        scope = otlp.scope(otlp.log_record(rng.randbytes(rng.choice([1, 900, 70_000])).hex()))
        body += otlp.request(f"h{number}", scope, job_id=number)
    body += otlp.nested(1, otlp.scope(), otlp.nested(1, otlp.labels(1, {"host.name": "late"})))
    body += otlp.nested(9, "unknown") + otlp.nested(1, otlp.scope(otlp.log_record("nameless")))
    expected = {(f"h{number}", str(number)) for number in range(300)} | {("late", ""), ("", "")}
    assert _authors(senders_of_otlp(Signal.LOGS, pack(body), _LIMIT)) == expected


@packings
def test_every_host_of_lines_is_found(pack):
    lines = [f"m,id={number},host=h{number % 700} v=1" for number in range(20_000)]
    lines += ["", "# a comment", r"m,host=a\ b\,c v=1", "m,hostname=cc,type=node value=1"]
    body = "\n".join(lines).encode()
    expected = {(host, "") for host in (*(f"h{number}" for number in range(700)), "a b,c", "cc")}
    assert _authors(senders_of_lines(pack(body), _LIMIT)) == expected
    for nameless in b"\nm v=1", b"\nm,hostname=cc v=1":
        assert _authors(senders_of_lines(pack(body + nameless), _LIMIT)) == expected | {("", "")}


@pytest.mark.parametrize("shape", ["empty resources", "empty scopes", "empty points", "bomb"])
def test_a_glance_takes_few_steps_whatever_the_message_holds(shape):
    signal, body = otlp.COSTLY[shape]("h", 1)
    packed = zstandard.compress(body)
    for steps in senders_of_otlp(Signal(signal), packed, _LIMIT), senders_of_lines(packed, _LIMIT):
        assert sum(1 for _ in steps) < 11_000


@packings
def test_damage_ends_it_and_keeps_what_was_found(pack):
    rng, first = random.Random(2), otlp.request("first", otlp.scope(otlp.log_record("x" * 200_000)))
    for _ in range(100):
        body = pack(first + rng.randbytes(rng.randrange(40)))
        assert ("first", "") in _authors(senders_of_otlp(Signal.LOGS, body, _LIMIT))
        cut = body[: rng.randrange(60)] + rng.randbytes(9)
        assert len(_authors(senders_of_otlp(Signal.LOGS, cut, _LIMIT))) <= 2


@packings
def test_sections_make_up_the_whole_message_or_say_that_they_do_not(pack):
    rng = random.Random(3)
    texts = [rng.randbytes(rng.choice([1, 900, 70_000])).hex() for _ in range(60)]
    entries = [otlp.request("h", otlp.scope(otlp.log_record(text))) for text in texts]
    lines = [f'm v="{text}"\n'.encode() for text in texts]
    for sections, units in (sections_of_otlp, entries), (sections_of_lines, lines):
        whole, edge = b"".join(units), rng.randrange(10**5)
        body = pack(whole[:edge]) + pack(whole[edge:])
        found = [one.plain for one in sections(body, _LIMIT) if one]
        assert b"".join(found) == whole and len(found) > 10
        assert found == units or all(one.endswith(b'"\n') for one in found)
        is_cut_seen = pack is not bytes or sections is sections_of_otlp
        for given in [(body, len(whole) - 1)] + [(pack(whole)[:-5], _LIMIT)] * is_cut_seen:
            with pytest.raises(BadData):
                list(sections(*given))
