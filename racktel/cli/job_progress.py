"""Progress on stderr: a bar on a terminal, and now and then a line in a log."""

import time
from typing import Self

import rich.console
import rich.progress

_LINE_SECONDS = 10


class Progress:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._done, self._total = title, 0, total
        self._console = rich.console.Console(stderr=True, soft_wrap=True)
        self._bar = rich.progress.Progress(
            console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task(title, total=total or None)
        self._next_line = time.monotonic() + _LINE_SECONDS

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, emoji=False)

    def advance(self, amount: int) -> None:
        self.update(self._done + amount, self._total)

    def update(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._bar.update(self._task, completed=done, total=total or None)
        if not self._console.is_terminal and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            share = f"{min(done / total, 1):.0%}" if total else f"{done:,} bytes"
            self.say(f"{self._title}: {share}")
