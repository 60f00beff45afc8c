"""Apache's password files."""

import base64
import hashlib
import hmac
import re
from functools import cache
from typing import Any

from racktel.errors import BadData

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-5])\$[./A-Za-z0-9]{53}")
_MD5 = re.compile(r"\$(apr1|1)\$[!-#%-~]{0,8}\$[./A-Za-z0-9]{22}")
_SHA1 = re.compile(r"\{SHA\}[A-Za-z0-9+/]{27}=")


def parse_htpasswd(text: str, name: str) -> dict[str, str]:
    """Each user's hash. Raises BadData, which never quotes a line."""
    users: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        user, _, stored = map(str.strip, line.partition(":"))
        if not (user and stored and user.isprintable()):
            raise BadData(f"{name}:{number}: expected user:hash, as `htpasswd -nB user` prints")
        # Taken as plain text, a hash of an unknown kind would itself become the password.
        looks_hashed = re.match(r"\$\w+\$|\{[\w-]+\}", stored)
        if looks_hashed and not any(kind.fullmatch(stored) for kind in (_BCRYPT, _MD5, _SHA1)):
            raise BadData(
                f"{name}:{number}: the hash is damaged or of an unsupported kind; "
                "use bcrypt with a cost up to 15 (`htpasswd -B`)"
            )
        if users.setdefault(user, stored) != stored:
            raise BadData(f"{name}:{number}: this user already has another password")
    return users


def matches(password: bytes, stored: str) -> bool:
    """It can take tens of milliseconds."""
    if _BCRYPT.fullmatch(stored):
        import bcrypt

        try:
            return bcrypt.checkpw(password[:72], stored.encode())  # htpasswd cuts it likewise
        except ValueError:
            return False
    if _MD5.fullmatch(stored):
        try:
            return bool(_md5_crypt(stored.startswith("$apr1$")).verify(password, stored))
        except ValueError:  # such as a NUL in the password
            return False
    if _SHA1.fullmatch(stored):
        password = b"{SHA}" + base64.b64encode(hashlib.sha1(password).digest())
    return hmac.compare_digest(password, stored.encode())


@cache
def _md5_crypt(is_apache: bool) -> Any:
    from passlib.hash import apr_md5_crypt, md5_crypt

    # Apache and OpenSSL take any character in a salt; libpass by default only those that it writes.
    return type("AnySalt", (apr_md5_crypt if is_apache else md5_crypt,), {"salt_chars": None})
