"""A block is the place of one passage in a message, with the ids and names that its fields give it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..text import Range

SOURCE_WORDS = "source|document|doc|passage|chunk|excerpt|snippet"
"""The words by which prompts and answers call a passage, joined by "|" for use in a pattern."""
NOUNS = f"{SOURCE_WORDS}|result|reference|citation|context"
"""Those words, and the ones that mean a passage only in a label or a citation, as "Result 2" does."""
FILE = re.compile(r"https?://\S+|\S.*\.(?:pdf|mdx?|txt|docx?|html?|csv|xlsx?|pptx?|rst|json|ya?ml)", re.I)
LONGEST_NAME = 200
SHORTEST_PASSAGE = 80
"""The fewest characters of prose that make a passage. Shorter items of a list are steps or rules."""

_NAME_KEYS = ("title", "name", "file", "path", "source", "url", "uri", "link", "href")
"""The keys under which a passage's names stand, the most readable first."""
_KEY = re.compile(
    rf"(?:(?:{NOUNS}|ref|article|file|page)[ _-]?)?(?:id|(?P<name>{'|'.join(_NAME_KEYS)}))"
    r"|_id|index|ref|citation",
    re.IGNORECASE,
)

Fields = list[tuple[str, str]]


class Block(NamedTuple):
    """Where a passage stands in its message."""

    start: int
    end: int
    body: Range
    """Its text, without the tags or the label."""
    ids: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """Titles, files and addresses, the most readable first."""


def block_of(start: int, end: int, body: Range, fields: Iterable[tuple[str, str]]) -> Block:
    """Make a block, with its ids and names taken from the `fields` that have an identifying key."""
    ids, names = [], []
    for key, value in fields:
        match = _KEY.fullmatch(key)
        value = value.strip(" \t\r\n*\"'")
        if match and 0 < len(value) <= (2000 if "://" in value else LONGEST_NAME):
            if match["name"]:
                names.append((_NAME_KEYS.index(match["name"].lower()), value))
            else:
                ids.append(value)
    names.sort(key=lambda name: name[0])
    return Block(start, end, body, tuple(ids), tuple(dict.fromkeys(name for _, name in names)))


def is_identifying(key: str) -> bool:
    """Whether a field or an attribute of this name holds an id, a title, a file or an address."""
    return _KEY.fullmatch(key) is not None
