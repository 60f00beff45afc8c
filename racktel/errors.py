"""The errors that cross component boundaries. Each says whether trying again can help."""


class RacktelError(Exception):
    """A failure with a message for the user; it is never shown with a traceback."""


class ConfigError(RacktelError):
    """The configuration or the command line is wrong (exit status 2)."""


class BadData(RacktelError):
    """The data is malformed or was rejected for good: sending it again cannot help."""


class TooLarge(BadData):
    """The data is over a stated limit."""


class TryAgain(RacktelError):
    """The data was not taken, and may be after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimited(TryAgain):
    """The destination takes only so many requests, whoever's data they hold."""


class Unreachable(TryAgain):
    """No connection was made, so the destination has seen none of the data."""


class Absent(RacktelError):
    """What a source reads is not on this machine. That is normal, so it is not an error."""


def describe(error: BaseException) -> str:
    """One line for a log or a user; some exceptions have no text of their own."""
    if isinstance(error, TimeoutError) and not str(error):
        return "timed out"
    if isinstance(error, RacktelError | OSError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
