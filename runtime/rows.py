"""One row of a user's table, whose cells are read as texts, lists, passages or booleans."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..engine.errors import ComeAgainError
from ..engine.prompt import Passage, as_context

CONTEXT_COLUMNS = (
    "context",
    "contexts",
    "retrieved_contexts",
    "documents",
    "passages",
    "knowledge",
    "evidence",
)
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Row:
    """One row. Methods take a column's accepted names, in lower case, and use the first with a value."""

    where: str
    fields: Mapping[str, Any]

    def error(self, cause: str) -> ComeAgainError:
        return ComeAgainError(f"{self.where}: {cause}")

    def column(self, *names: str) -> str | None:
        """The first of `names` that is a column here, even an empty one."""
        return next((name for name in names if name in self.fields), None)

    def get(self, *names: str) -> Any:
        """Returns the first value that is not blank, or None."""
        values = (self.fields.get(name) for name in names)
        return next((v for v in values if v is not None and (not isinstance(v, str) or v.strip())), None)

    def require(self, *names: str) -> Any:
        if (value := self.get(*names)) is not None:
            return value
        if name := self.column(*names):
            raise self.error(f'"{name}" is empty.')
        others = f" (or {', '.join(names[1:])})" if names[1:] else ""
        found = ", ".join(name[:40] for name in islice(self.fields, 20))
        raise self.error(f'there is no column "{names[0]}"{others}. The columns are: {found}.')

    def text(self, *names: str) -> str:
        value = self.require(*names)
        if isinstance(value, list | dict):
            raise self.error(f'"{self.column(*names)}" must be text, not a list or an object.')
        return _clean(value)

    def optional_text(self, *names: str) -> str | None:
        return None if self.get(*names) is None else self.text(*names)

    def texts(self, *names: str, separator: str | None = None) -> list[str]:
        """Returns a list of texts, from a list in a cell or nested as in SQuAD and TriviaQA.

        It may be empty.
        """
        value = self.get(*names)
        if isinstance(value, str):
            value = _unpack(value.strip(), separator)
        return list(dict.fromkeys(filter(None, _flatten(value))))

    def context(self, *names: str) -> tuple[Passage, ...]:
        """Reads passages from a text, an object or a list, in the usual columns unless `names` are given."""
        value = self.get(*names or CONTEXT_COLUMNS)
        if isinstance(value, str):
            value = _unpack(value.strip(), None)
        items = value if isinstance(value, list | tuple) else [value]
        return as_context(_passage(item) for item in items if item not in (None, {}, []))

    def flag(self, *names: str, words: Mapping[str, bool] | None = None) -> bool:
        """Reads a boolean: true, yes or 1, their opposites, or one of the extra `words`."""
        value = self.text(*names)
        known = {**_TRUTH, **(words or {})}
        if (truth := known.get(value.casefold())) is None:
            accepted = ", ".join(("true", "false", "yes", "no", "1", "0", *(words or ())))
            raise self.error(f'"{self.column(*names)}" is {value[:40]!r}. Use one of: {accepted}.')
        return truth


def _clean(value: Any) -> str:
    return unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", str(value))).replace("\xa0", " ").strip()


def _unpack(cell: str, separator: str | None) -> Any:
    """Parses a list or object in a cell: as JSON, a Python literal, or NumPy's form without commas."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in (json.loads, _python_literal):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell.split(separator) if separator else cell


def _python_literal(cell: str) -> Any:
    # Python would join strings that have no comma between them.
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_QUOTED.sub(lambda match: match[1] + "," * bool(match[2]), cell))


def _flatten(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            nested = [item[key] for key in ("aliases", "value", "text") if key in item]
            pending.extend(nested or ([_as_json(item)] if item else []))
        elif isinstance(item, list | tuple):
            pending.extend(reversed(item))
        elif item is not None:
            yield _clean(item)


def _passage(item: Any) -> tuple[str, str | None]:
    """Returns a passage's text and source. An object other than `{"text", "source"}` is read as JSON text."""
    if isinstance(item, Mapping) and isinstance(item.get("text"), str) and set(item) <= {"text", "source"}:
        return _clean(item["text"]), _clean(item.get("source") or "")
    return _clean(_as_json(item) if isinstance(item, Mapping | list | tuple) else item), None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
