"""Cross-origin requests, for applications that send from a browser."""

from collections.abc import Mapping

from racktel.config.settings import Settings, setting

_ALWAYS_ALLOWED = ("accept", "content-type", "content-encoding", "x-requested-with")


class CorsSettings(Settings):
    allowed_origins: list[str] = setting("Origins; each may hold one `*`.", default=[])
    allowed_headers: list[str] = setting("Further request headers, or `*`.", default=[])
    max_age: int = setting("Seconds for which a browser may keep the answer.", default=0)

    def _allows(self, origin: str) -> bool:
        for allowed in self.allowed_origins:
            head, star, tail = allowed.lower().partition("*")
            if origin == head or (
                star and origin.startswith(head) and origin[len(head) :].endswith(tail)
            ):
                return True
        return False

    def reply_headers(self, request: Mapping[str, str], preflight: bool) -> dict[str, str]:
        """Empty unless the request's origin is allowed."""
        origin = request.get("Origin", "")
        if not (origin and origin.isascii() and self._allows(origin.lower())):
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        if "*" not in self.allowed_origins:  # or any site could use a browser's saved login
            headers["Access-Control-Allow-Credentials"] = "true"
        if preflight:
            asked = request.get("Access-Control-Request-Headers", "")
            listed = ", ".join([*_ALWAYS_ALLOWED, *self.allowed_headers])
            echo = "*" in self.allowed_headers and asked.isascii()
            headers["Access-Control-Allow-Headers"] = asked if echo else listed
            headers["Access-Control-Allow-Methods"] = "GET, POST"
            if self.max_age:
                headers["Access-Control-Max-Age"] = str(self.max_age)
        return headers
