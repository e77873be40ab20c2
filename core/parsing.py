"""Reads the text of an agents file, and finds the line of anything in it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from . import limits
from .definitions import Definitions
from .errors import DefinitionError, Location, Problem, suggest


@dataclass(frozen=True)
class Source:
    """A parsed file."""

    name: str
    root: Any

    def place(self, problems: Iterable[Problem]) -> list[Problem]:
        return [replace(each, place=f"{self.name}:{self._line(each.at)}") for each in problems]

    def _line(self, at: Location) -> int:
        node = marked = self.root
        for key in at:
            found = next(((mark, child) for name, mark, child in _children(node) if name == str(key)), None)
            if found is None:
                break
            marked, node = found
        return marked.start_mark.line + 1


def parse(data: bytes, name: str) -> tuple[Definitions, Source]:
    """Raises DefinitionError, with the file and line of each problem."""

    def refuse(message: str, line: int = 1) -> DefinitionError:
        return DefinitionError([Problem((), message, f"{name}:{line}")])

    if len(data) > limits.FILE:
        raise refuse(f"The file is over {limits.FILE >> 20} MB. Move some agents to a file of their own.")
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.max_depth = limits.NESTING
    try:
        root = yaml.compose(data)
        if not isinstance(root, MappingNode):
            raise refuse("The file must be a YAML mapping that has the key `agents`.")
        if _values(root, {}) > limits.FILE_VALUES:
            raise refuse(f"The file has over {limits.FILE_VALUES:,} values once its aliases are expanded.")
        document = yaml.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise refuse(f"The file is nested more than {limits.NESTING} levels deep.") from None
    except MarkedYAMLError as error:
        marked: Any = error
        line = (marked.problem_mark or marked.context_mark).line + 1
        raise refuse(f"This is not valid YAML: {(marked.problem or marked.context)[:300]}", line) from None
    except (YAMLError, ValueError) as error:
        raise refuse(f"This is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    source = Source(name, root)
    try:
        return Definitions.model_validate(document, by_name=False), source
    except ValidationError as error:
        raise DefinitionError(source.place(map(_problem, error.errors()))) from None


def _children(node: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each child's key, the node that marks its line, and the child."""
    items: Any = node.value
    if isinstance(node, MappingNode):
        yield from ((str(key.value), key, value) for key, value in items)
    elif isinstance(node, SequenceNode):
        yield from ((str(index), item, item) for index, item in enumerate(items))


def _values(node: Any, counted: dict[int, float]) -> float:
    """How many values the node expands to, a long text counting as several. A loop has no end."""
    if id(node) not in counted:
        counted[id(node)] = float("inf")
        own = 1 + (len(node.value) // 100 if isinstance(node.value, str) else 0)
        counted[id(node)] = own + sum(_values(child, counted) for _, _, child in _children(node))
    return counted[id(node)]


def _problem(error: ErrorDetails) -> Problem:
    at = tuple(key for key in error["loc"] if key != "[key]")
    message = error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if error["type"] == "extra_forbidden":
        message = f"Unknown key {at[-1]!r}. {suggest(str(at[-1]), _keys(at[:-1]))}"
    elif error["type"] == "missing":
        message = "This key is required."
    elif error["type"] in ("model_type", "dict_type"):
        message = "This must be a mapping of keys to values."
    elif error["type"] == "string_type" and error["input"] is not None:
        message = "This must be text. Put it in quotes."
    return Problem(at, message)


def _keys(at: Location) -> list[str]:
    """The keys that are valid in the mapping at `at`."""

    def model_in(annotation: Any) -> Any:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return annotation
        return next((found for each in get_args(annotation) if (found := model_in(each))), None)

    model: Any = Definitions
    names = 0  # How many of the next keys are the user's own names or list positions.
    for key in at:
        if names:
            names -= 1
            continue
        annotation = next(f.annotation for n, f in model.model_fields.items() if (f.alias or n) == key)
        model, names = model_in(annotation), str(annotation).count("dict[") + str(annotation).count("list[")
    return [field.alias or name for name, field in model.model_fields.items()]
