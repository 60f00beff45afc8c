"""A folder that stands for a node's `/`."""

import os
import shutil


class Files:
    def __init__(self, root: str) -> None:
        self.root = root
        self._texts: dict[str, str] = {}

    def write(self, path: str, content: object) -> None:
        """In place, since readers keep kernel files open."""
        text = f"{content}\n"
        if (before := self._texts.get(path)) == text:
            return
        if before is None:
            os.makedirs(os.path.dirname(f"{self.root}/{path}"), exist_ok=True)
        self._texts[path] = text
        descriptor = os.open(f"{self.root}/{path}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)

    def link(self, path: str, target: str) -> None:
        os.makedirs(os.path.dirname(f"{self.root}/{path}"), exist_ok=True)
        os.symlink(f"{self.root}/{target}", f"{self.root}/{path}")

    def date(self, path: str, moment: float) -> None:
        os.utime(f"{self.root}/{path}", (moment, moment))

    def remove(self, folder: str) -> None:
        shutil.rmtree(f"{self.root}/{folder}", ignore_errors=True)
        self._texts = {p: text for p, text in self._texts.items() if not p.startswith(f"{folder}/")}
