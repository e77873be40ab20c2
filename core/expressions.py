"""Templates (sandboxed Jinja) and conditions (CEL). Users' text is only ever a value in them."""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

from pydantic_core import to_jsonable_python

from . import limits
from .errors import ToolError
from .wire import Values, as_text, size

_ONE_EXPRESSION = re.compile(r"\{\{(?![-+])((?:(?!\}\}|\{\{).)*)(?<!-)\}\}", re.DOTALL)
_TOO_LONG = f"its output is over {limits.TEMPLATE_OUTPUT // limits.KB} KB"


def render(template: str, values: Values) -> str:
    """Raises ToolError if a value is missing or the output is too long."""
    if not _is_template(template):
        return template
    try:
        parts: list[str] = []
        length = 0
        for part in _template(template).generate(values):
            parts.append(part)
            length += len(part)
            if length > limits.TEMPLATE_OUTPUT:
                raise ValueError(_TOO_LONG)
        return "".join(parts)
    except Exception as error:
        raise ToolError(f"The template {template[:80]!r} failed: {error}") from None


def fill(template: Any, values: Values) -> Any:
    """Renders each string in a JSON value. A string that is one `{{ expression }}` keeps the value's type."""
    match template:
        case str() if one := _ONE_EXPRESSION.fullmatch(template):
            try:
                value = to_jsonable_python(_expression(one[1])(values), fallback=str)
                if size(value) > limits.TEMPLATE_OUTPUT:
                    raise ValueError(_TOO_LONG)
                return value
            except Exception as error:
                raise ToolError(f"The template {template[:80]!r} failed: {error}") from None
        case str():
            return render(template, values)
        case _:
            return map_items(template, lambda item: fill(item, values))


def names_in(template: Any) -> set[str]:
    """The names that the templates in a JSON value read. Raises ValueError for bad syntax."""
    strings = (leaf for leaf in leaves(template) if isinstance(leaf, str) and _is_template(leaf))
    return set[str]().union(*map(_names, strings))


def holds(condition: str, values: Values) -> bool:
    """Raises ToolError unless the condition evaluates to true or false."""
    try:
        outcome = compile_condition(condition).execute(values)
    except Exception as error:
        raise ToolError(f"The condition {condition!r} failed: {error}") from None
    if not isinstance(outcome, bool):
        raise ToolError(f"The condition {condition!r} is neither true nor false.")
    return outcome


@lru_cache(maxsize=1024)
def compile_condition(condition: str) -> Any:
    """Raises ValueError for bad syntax."""
    import cel

    return cel.compile(condition)


def leaves(value: Any) -> Iterator[Any]:
    """Every scalar in a JSON value."""
    children: Any = value
    if isinstance(value, dict | list):
        for child in children.values() if isinstance(value, dict) else children:
            yield from leaves(child)
    else:
        yield value


def map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """A JSON list or object with each item changed. A scalar is returned as it is."""
    items: Any = value
    if isinstance(value, dict):
        return {key: change(item) for key, item in items.items()}
    return [change(item) for item in items] if isinstance(value, list) else value


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


@cache
def _environment() -> Any:
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Environment(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(["*", "**"])

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            # A count can come from a user, and the product is built before its length can be checked.
            for sequence, count in ((left, right), (right, left)):
                repeats = isinstance(sequence, str | list) and isinstance(count, int)
                if repeats and size(sequence) * count > 4 * limits.TEMPLATE_OUTPUT:
                    raise ValueError(_TOO_LONG)
            if operator == "**" and abs(right) > 1000:
                raise ValueError(_TOO_LONG)
            return super().call_binop(context, operator, left, right)

        def getattr(self, obj: Any, attribute: str) -> Any:
            # `order.items` means the key, not the method of the same name.
            return self.getitem(obj, attribute)

    def show(value: Any) -> Any:
        return as_text(value) if type(value) in (dict, list, bool) else value

    return Environment(undefined=StrictUndefined, finalize=show, keep_trailing_newline=True)


@lru_cache(maxsize=4096)
def _template(template: str) -> Any:
    return _environment().from_string(template)


@lru_cache(maxsize=4096)
def _expression(source: str) -> Any:
    return _environment().compile_expression(source, undefined_to_none=False)


@lru_cache(maxsize=4096)
def _names(template: str) -> frozenset[str]:
    from jinja2 import TemplateSyntaxError, meta

    try:
        return frozenset(meta.find_undeclared_variables(_environment().parse(template)))
    except TemplateSyntaxError as error:
        raise ValueError(error.message) from None
