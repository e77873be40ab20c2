"""An earlier version of an agents file, loaded only to be compared with the current one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import RetinueError
from ..core.tools import Tool
from .project import Project

T = TypeVar("T")


class Earlier(Project):
    """Takes each tool module and key from beside the earlier file if it is there, else from `current`.

    A blank stands in for what is in neither place: removing a tool or an approver is an ordinary change.
    """

    def __init__(self, file: Path, current: Project) -> None:
        self.notes: dict[str, None] = {}
        """What the reader of the comparison should know about how it was made."""
        self._current = current
        super().__init__(file)

    def _import(self, reference: str) -> Tool[..., Any]:
        module, _, name = reference.partition(":")
        stem = module.replace(".", "/")
        try:
            return self._from(f"{stem}.py", lambda: Project._import(self, reference))
        except Exception as error:
            why = str(error).rstrip(".")
            self.notes[f"{reference} no longer loads ({why}), so its earlier rules are not known."] = None
            return Tool(lambda: None, name)

    def public_key(self, approver: str, key: str) -> str:
        if key.startswith("ssh-"):
            return super().public_key(approver, key)
        try:
            return self._from(key, lambda: Project.public_key(self, approver, key))
        except RetinueError:
            self.notes[f"The earlier key of {approver}, {key}, cannot be read."] = None
            return f"unknown key of {approver}"

    def _has_folder(self, folder: str) -> bool:
        return True

    def _from(self, path: str, load: Callable[[], T]) -> T:
        own = self.folder
        if not (own / path).is_file():
            self.folder = self._current.folder
        try:
            loaded = load()
            if self.folder.resolve() == self._current.folder.resolve():
                self.notes[f"Both versions use today's {path}, so changes inside it are not seen."] = None
            return loaded
        finally:
            self.folder = own
