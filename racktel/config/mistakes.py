"""Gathers what is wrong with a configuration, so that one run can name all of it."""

import contextlib
from collections.abc import Iterator, Sequence

from racktel.errors import ConfigError

MAX_MISTAKES = 100


class ManyMistakes(ConfigError):
    """Its text has a line for each."""

    def __init__(self, messages: Sequence[str]) -> None:
        more = [f"stopped after {MAX_MISTAKES} mistakes"] if len(messages) >= MAX_MISTAKES else []
        self.messages = messages[:MAX_MISTAKES]
        super().__init__("\n".join([*self.messages, *more]))


class Mistakes:
    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, error: ConfigError) -> None:
        """Raises once there are too many to be of use."""
        messages = error.messages if isinstance(error, ManyMistakes) else [str(error)]
        self._messages |= dict.fromkeys(messages)
        if len(self._messages) >= MAX_MISTAKES:
            self.raise_any()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """A ConfigError ends the block, and is kept for later."""
        try:
            yield
        except ConfigError as error:
            self.add(error)

    def raise_any(self) -> None:
        if self._messages:
            raise self.error() from None

    def error(self) -> ConfigError:
        return ManyMistakes(list(self._messages))
