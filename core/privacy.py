"""Keeps the values of private variables from models and approvers."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from .expressions import leaves, map_items
from .wire import Values, as_text

MASK = "[private]"


class Mask:
    """Hides the exact values that the variables named in `private` have in any of `variables`."""

    def __init__(self, private: Collection[str], variables: Iterable[Values]) -> None:
        self._private = private
        values = [each[name] for each in variables for name in private if name in each] if private else []
        texts = {as_text(leaf) for leaf in leaves(values) if not isinstance(leaf, bool | None)} - {""}
        # A result is often JSON, in which the same value is spelt with escapes.
        texts |= {json.dumps(text, ensure_ascii=only)[1:-1] for text in texts for only in (True, False)}
        # A very short value is hidden only where it stands alone: 7 must not eat into 1975.
        patterns = [
            re.escape(text) if len(text) > 3 else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in sorted(texts, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join([re.escape(MASK), *patterns])) if patterns else None
        self.key = self._pattern.pattern if self._pattern else ""
        """Equal for masks that hide the same texts, for caches."""

    def __bool__(self) -> bool:
        return self._pattern is not None

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if type(value) in (int, float):
            return value if self.text(as_text(value)) == as_text(value) else MASK
        masked = map_items(value, self.value)
        return self._keys(masked) if self and isinstance(value, dict) else masked

    def variables(self, variables: Values) -> Values:
        return {name: MASK if name in self._private else self.value(v) for name, v in variables.items()}

    def public(self, variables: Values) -> Values:
        """The variables that a prompt may use."""
        return {name: self.value(v) for name, v in variables.items() if name not in self._private}

    def _keys(self, items: Values) -> Values:
        """Keys that come out the same are numbered, so that an approver still sees every item."""
        masked: Values = {}
        for index, (key, item) in enumerate(items.items()):
            name = self.text(key)
            while name in masked:
                name += f" {index + 1}"
            masked[name] = item
        return masked
