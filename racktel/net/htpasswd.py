"""Apache's password files."""

import base64
import hashlib
import hmac
import re

from racktel.errors import BadData

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-5])\$[./A-Za-z0-9]{53}")
_MD5 = re.compile(r"(\$apr1\$|\$1\$)([!-#%-~]{0,8})\$([./A-Za-z0-9]{22})")
_SHA1 = re.compile(r"\{SHA\}[A-Za-z0-9+/]{27}=")
_ALPHABET = "./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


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
    if found := _MD5.fullmatch(stored):
        made = _md5_crypt(password, found[1].encode(), found[2].encode())
        return hmac.compare_digest(made, found[3])
    if _SHA1.fullmatch(stored):
        password = b"{SHA}" + base64.b64encode(hashlib.sha1(password).digest())
    return hmac.compare_digest(password, stored.encode())


def _md5_crypt(password: bytes, magic: bytes, salt: bytes) -> str:
    """What `htpasswd` makes when given no option."""
    size = len(password)
    start = password + magic + salt
    start += (hashlib.md5(password + salt + password).digest() * (size // 16 + 1))[:size]
    start += b"".join(b"\0" if size >> i & 1 else password[:1] for i in range(size.bit_length()))
    digest = hashlib.md5(start).digest()
    for turn in range(1000):
        first, last = (password, digest) if turn & 1 else (digest, password)
        middle = (salt if turn % 3 else b"") + (password if turn % 7 else b"")
        digest = hashlib.md5(first + middle + last).digest()
    order = 12, 6, 0, 13, 7, 1, 14, 8, 2, 15, 9, 3, 5, 10, 4, 11
    bits = int.from_bytes(bytes(digest[i] for i in order), "little")
    return "".join(_ALPHABET[bits >> 6 * i & 63] for i in range(22))
