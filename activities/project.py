"""A project on disk: its agents file, tools and keys, read again whenever one changes."""

import importlib
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core import limits, validation
from ..core.catalog import Catalog
from ..core.definitions import Definitions, Function, Model
from ..core.errors import DefinitionError, Location, Problem, RetinueError, suggest
from ..core.parsing import Source, parse
from ..core.protocol import DEFAULT_QUEUE
from ..core.tools import Tool
from ..core.wire import digest
from .keyfiles import read_public
from .stamps import stamp_of

log = logging.getLogger("retinue")


class Project:
    """Raises DefinitionError if the definitions are invalid at the start.

    Args:
        agents: The path of an agents file, or definitions built in Python.
        default_queue: The task queue, if the definitions name none.
        folder: Where tools, keys and documents are. By default, beside the file.
        stand_in: Gives each agent's model, whatever the definitions say. For tests.
    """

    def __init__(
        self,
        agents: str | Path | Definitions,
        default_queue: str = DEFAULT_QUEUE,
        folder: Path | None = None,
        stand_in: Callable[[str], Model | None] | None = None,
    ) -> None:
        self._agents = agents if isinstance(agents, Definitions) else Path(agents)
        self.file = None if isinstance(self._agents, Definitions) else self._agents.absolute()
        self.folder = folder or (self.file.parent if self.file else Path.cwd())
        self.source: Source | None = None
        self._default_queue = default_queue
        self._stand_in = stand_in
        self._lock = threading.Lock()
        self._watched: dict[Path, object] = {}
        self.last = self._load()

    @property
    def stale(self) -> bool:
        """Whether `current` has files to read."""
        return self._lock.locked() or any(stamp_of(path) != stamp for path, stamp in list(self._watched.items()))

    def current(self) -> Catalog:
        """The catalog as the files now stand. While they are invalid: the last valid one, with a fault."""
        if self.stale:
            with self._lock:
                if any(stamp_of(path) != stamp for path, stamp in self._watched.items()):
                    self._reload()
        return self.last

    def tool_sources(self) -> list[bytes]:
        """The contents of the files in which the tools are defined."""
        modules = (sys.modules.get(each.function.__module__) for each in self.last.functions.values())
        files = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
        return [file.read_bytes() for file in sorted(files) if file.is_file()]

    def _reload(self) -> None:
        try:
            self.last = self._load()
            log.info("Loaded %s: %s", self.file or "the definitions", ", ".join(self.last.agents))
        except Exception as error:  # Whatever went wrong, the old rules must stop counting.
            self.last = replace(self.last, fault=str(error))
            log.error("Calls that need a permission are refused until this is mended:\n%s", error)

    def _load(self) -> Catalog:
        self._watched = {}
        if isinstance(self._agents, Definitions):
            definitions = self._agents
        else:
            assert self.file
            self._watched[self.file] = stamp_of(self.file)
            definitions, self.source = read_definitions(self.file, str(self._agents))

        problems: list[Problem] = []
        functions: dict[str, Tool[..., Any]] = {}
        for reference, at in _functions(definitions):
            try:
                function = self._import(reference) if isinstance(reference, str) else reference
                _ = function.schema
                functions[str(reference)] = function
            except Exception as error:
                cause = error if isinstance(error, RetinueError) else f"{type(error).__name__}: {error}"
                problems.append(Problem(at, f"Cannot load {getattr(reference, 'name', reference)}: {cause}"))
        public: dict[str, str] = {}
        for name, approver in definitions.approvers.items():
            try:
                public[name] = self.public_key(name, approver.key)
            except RetinueError as error:
                problems.append(Problem(("approvers", name, "key"), str(error)))
        for name, agent in definitions.agents.items():
            for key, knowledge in agent.knowledge.items():
                if not self._has_folder(knowledge.folder):
                    at = ("agents", name, "knowledge", key)
                    problems.append(Problem(at, f"There is no folder {knowledge.folder}."))

        queue = definitions.task_queue or self._default_queue
        catalog = Catalog(definitions, queue, functions, public, os.environ.get("RETINUE_MODEL"), self._stand_in)
        if problems := problems or validation.problems(catalog):
            raise DefinitionError(self.source.place(problems) if self.source else problems)
        return catalog

    def _has_folder(self, folder: str) -> bool:
        return (self.folder / folder).is_dir()

    def public_key(self, approver: str, key: str) -> str:
        if not key.startswith("ssh-"):
            path = self.folder / Path(key).expanduser()
            self._watched[path] = stamp_of(path)
        make = f"retinue keys new {approver} --out {key.removesuffix('.pub')}"
        return read_public(key, self.folder, f" Make it with `{make}`.")

    def _import(self, reference: str) -> Tool[..., Any]:
        module_name, _, name = reference.partition(":")
        members: dict[str, Any] = vars(self._module(module_name))
        tools: dict[str, Any] = {key: each for key, each in members.items() if isinstance(each, Tool)}
        if name in tools:
            return tools[name]
        if name in members:
            raise RetinueError("it is not decorated with @tool.")
        raise RetinueError(f"{module_name} has no {name!r}. {suggest(name, tools)}")

    def _module(self, name: str) -> ModuleType:
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        path = self.folder / f"{name.replace('.', '/')}.py"
        importlib.invalidate_caches()
        found = importlib.util.find_spec(name)
        if not path.is_file() or (found and found.origin and path.samefile(found.origin)):
            return importlib.import_module(name)
        # Another project in this process has a module of the same name.
        alias = f"{name.replace('.', '_')}_{digest(str(path))}"
        if alias not in sys.modules:
            spec = importlib.util.spec_from_file_location(alias, path)
            assert spec and spec.loader
            module = sys.modules[alias] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[alias]
                raise
        return sys.modules[alias]


def read_definitions(file: Path, name: str | None = None) -> tuple[Definitions, Source]:
    """The file as written, with nothing in it resolved. `name` is what errors call it."""
    try:
        with file.open("rb") as opened:
            return parse(opened.read(limits.FILE + 1), name or str(file))
    except OSError as error:
        hint = "Name the agents file with -f, or start a project with `retinue init`."
        raise RetinueError(f"Cannot read {name or file}: {error.strerror}. {hint}") from None


def _functions(definitions: Definitions) -> Iterator[tuple[Function, Location]]:
    holders: list[tuple[Any, Location]] = [(topic, ("topics", name)) for name, topic in definitions.topics.items()]
    for name, agent in definitions.agents.items():
        holders += [(use, ("agents", name, "tools", index)) for index, use in enumerate(agent.tools)]
        holders += [(topic, ("agents", name, "topics", key)) for key, topic in agent.topics.items()]
    return ((holder.run, (*at, "run")) for holder, at in holders if holder.run is not None)
