"""Apache's password files."""

import base64
import hashlib
import hmac
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from racktel.errors import BadData

_PLAIN = "{PLAIN}"  # nginx's mark for a password that is no hash, whatever it looks like
_DIGIT = "[./A-Za-z0-9]"
_SHA_CRYPT = r"(?:rounds=(?:[1-9][0-9]{3,5}|1000000)\$)?(?!rounds=)[!-#%-9;-~]{0,16}\$"
# By libpass's name. Costs are bounded, since anyone can make us check a password.
_HASHES = {
    "bcrypt": re.compile(rf"\$2[aby]\$(0[4-9]|1[0-5])\${_DIGIT}{{53}}"),
    "apr_md5_crypt": re.compile(rf"\$apr1\$[!-#%-~]{{0,8}}\${_DIGIT}{{22}}"),
    "md5_crypt": re.compile(rf"\$1\$[!-#%-~]{{0,8}}\${_DIGIT}{{22}}"),
    "sha256_crypt": re.compile(rf"\$5\${_SHA_CRYPT}{_DIGIT}{{43}}"),
    "sha512_crypt": re.compile(rf"\$6\${_SHA_CRYPT}{_DIGIT}{{86}}"),
    "des_crypt": re.compile(rf"{_DIGIT}{{12}}[.26AEIMQUYcgkosw]"),  # its last two bits are 0
    "ldap_sha1": re.compile(r"\{SHA\}[A-Za-z0-9+/]{27}="),
}
_NAMES_A_SCHEME = re.compile(r"\$\w+\$|\{[\w-]+\}")
_LOOKS_HASHED = re.compile(
    rf"""[!*"']*(?: \$\w+[$,].* | \{{[\w.-]+\}}.*  # also when locked or in quotes
        | .{{0,40}}\$\w+\$.{{20,}}                 # as other programs write them
        | (?:.*:)?(?:[0-9a-fA-F]{{8}}){{4,16}}     # a bare digest, or htdigest's line
        | (?:[A-Za-z0-9+/]{{22}}==|[A-Za-z0-9+/]{{27}}=|[A-Za-z0-9+/]{{43}}=|[A-Za-z0-9+/]{{86}}==)
        | _{_DIGIT}{{19}} | {_HASHES["des_crypt"].pattern} | LK\* | )["',;]*""",
    re.VERBOSE,
)


def parse_htpasswd(
    text: str, name: str, problem: Callable[[str], None] | None = None
) -> dict[str, str]:
    """Each user's hash. A bad line goes to `problem`, or else raises BadData; neither quotes it.

    Whoever has a bad line cannot log in. A text in which no line names a user always raises.
    """
    users: dict[str, str] = {}
    refused, causes = set(), []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        user, colon, given = map(str.strip, line.partition(":"))
        try:
            if not (user and given and user.isprintable()):
                raise ValueError("expected user:hash, as `htpasswd -nB user` prints")
            stored = _stored(given)
            if users.setdefault(user, stored) != stored:
                raise ValueError("this user already has another password")
        except ValueError as error:
            causes.append(f"{name}:{number}: {error}")
            refused |= {user} if colon else set()
    for cause in causes:
        if problem is None or not (users or refused):
            raise BadData(cause)
        problem(cause)
    return {user: stored for user, stored in users.items() if user not in refused}


def _stored(given: str) -> str:
    """Taken as plain text, a hash of an unknown kind would itself become the password."""
    first = re.split(r":|\s+#", given, maxsplit=1)[0].strip()  # a remark may follow a hash
    for text in given, first:
        if scheme_of(text):
            return text
    if given.startswith(_PLAIN) and given != _PLAIN:
        return given
    if _NAMES_A_SCHEME.match(given):
        raise ValueError(
            "the hash is damaged or of an unsupported kind; "
            "use bcrypt with a cost up to 15 (`htpasswd -B`)"
        )
    if any(_LOOKS_HASHED.fullmatch(text) for text in (given, first or given, given.split()[0])):
        raise ValueError(
            "this looks like a locked account or a hash of an unsupported kind; "
            f"use `htpasswd -B`, or put {_PLAIN} before a plain password"
        )
    return given


def scheme_of(stored: str) -> str:
    """Empty for a plain password."""
    return next((name for name, form in _HASHES.items() if form.fullmatch(stored)), "")


def matches(password: bytes, stored: str) -> bool:
    """It can take tens of milliseconds."""
    scheme = scheme_of(stored)
    try:
        if scheme == "bcrypt":
            import bcrypt

            return bcrypt.checkpw(password[:72], stored.encode())  # htpasswd cuts it likewise
        if scheme.endswith("_crypt"):
            return bool(_crypt(scheme).verify(password, stored))
    except ValueError:  # such as a NUL in the password
        return False
    if scheme == "ldap_sha1":
        password = b"{SHA}" + base64.b64encode(hashlib.sha1(password).digest())
    return hmac.compare_digest(password, stored.removeprefix(_PLAIN).encode())


@cache
def _crypt(scheme: str) -> Any:
    from passlib.registry import get_crypt_handler

    # Apache and OpenSSL take any character in a salt; libpass by default only those that it writes.
    return type("AnySalt", (get_crypt_handler(scheme),), {"salt_chars": None})
