"""Password files, against Apache's own `htpasswd`."""

import asyncio
import base64
import hashlib
import subprocess

import pytest

from racktel.extensions.basicauth import BasicAuth
from racktel.extensions.bearertokenauth import BearerTokenAuth
from racktel.net.htpasswd import matches, parse_htpasswd
from racktel.testing import build
from tests.support import program

DES = "ab5da3hZp5iFU"


def apaches_line(options, password):
    command = [program("htpasswd"), "-nb", *options.split(), "u", password]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("options", ["-m", "-2", "-5", "-5 -r 1000", "-B -C 4", "-d", "-s"])
@pytest.mark.parametrize("password", ["wonder", "pä$s: with more than 8 bytes"])
def test_the_password_logs_in_and_its_hash_does_not(options, password):
    line = apaches_line(options, password)
    for remark in "", ":Some Name", "  # since May":
        stored = parse_htpasswd(line + remark, "f")["u"]
        assert matches(password.encode(), stored) and not matches(b"other", stored)
        assert not any(matches(text.encode(), stored) for text in (line[2:], line[2:] + remark))


@pytest.mark.parametrize(
    "given",
    [
        f"!{DES}",
        f'"{DES}"',
        "*",
        "!!",
        "$y$j9T$salt$" + "a" * 43,
        "$2y$17$" + "a" * 53,
        "$6$rounds=999999999$salt$" + "a" * 86,
        "$$apr1$$saltsalt$$" + "a" * 22,
        "pbkdf2_sha256$600000$salt$" + "a" * 43,
        "{SSHA}" + "a" * 32,
        "_J9..CCCCXBrJUJV154M",
        hashlib.sha256().hexdigest(),
        "realm:" + hashlib.md5().hexdigest(),
        base64.b64encode(hashlib.sha1().digest()).decode(),
    ],
)
def test_what_looks_hashed_is_refused_by_line_and_costs_no_other_user(given):
    causes = []
    assert parse_htpasswd(f"a:one\nu:{given}\nb:two", "f", causes.append).keys() == {"a", "b"}
    assert len(causes) == 1 and causes[0].startswith("f:2: ") and given not in causes[0]


@pytest.mark.parametrize("given", ["wonder", "pa$s$word", "a:b c", "!now", "{PLAIN}" + DES])
def test_plain_passwords(given):
    stored = parse_htpasswd(f"u:{given}", "f")["u"]
    assert matches(given.removeprefix("{PLAIN}").encode(), stored)


async def test_locking_the_last_user_out_is_obeyed(tmp_path):
    (path := tmp_path / "users").write_text("u:one\n")
    basic, login = build(BasicAuth, {"htpasswd": {"file": str(path)}}), "Basic dTpvbmU="
    assert await basic.authenticate(login) == "u"
    path.write_text("u:$locked$\n")
    await asyncio.sleep(1.1)
    assert await basic.authenticate(login) is None


async def test_a_bad_line_of_a_token_file_costs_only_its_token(tmp_path, caplog):
    (path := tmp_path / "tokens").write_text("twice a\ntwice b\nBearer x\ngood c\n")
    bearer = build(BearerTokenAuth, {"filename": str(path)})
    assert [await bearer.authenticate(f"Bearer {one}") for one in ("twice", "good")] == [None, "c"]
    assert "tokens:2" in caplog.text and "tokens:3" in caplog.text and "twice" not in caplog.text
