"""Lists of English phrases, kept as text in `lists/`.

A list is a `[name]` line and then regular expressions, separated by a comma and a space or by line
ends. Within one, `{name}` stands for any entry of another list.
"""

import re
from pathlib import Path

_HEADING = re.compile(r"^\[(\w+)\]$", re.MULTILINE)
_COMMENT = re.compile(r"^#.*", re.MULTILINE)
_REFERENCE = re.compile(r"\{([a-z_]+)\}")


def _read(name: str) -> dict[str, list[str]]:
    text = Path(__file__).parent.joinpath("lists", name).read_text(encoding="utf-8")
    _, *parts = _HEADING.split(_COMMENT.sub("", text))
    return {
        name: re.split(", |\n+", body.strip()) for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


_LISTS = _read("requests.txt") | _read("answers.txt")


def any_of(name: str) -> str:
    return _REFERENCE.sub(lambda reference: any_of(reference[1]), f"(?:{'|'.join(_LISTS[name])})")


def phrase(name: str, flags: int = 0) -> re.Pattern[str]:
    """Matches any entry of the list, as whole words."""
    return re.compile(rf"(?<!\w){any_of(name)}(?!\w)", flags)
