"""Finds the passages in a message by its layout, each with the id and the names that the message gives it.

The first layout that fits a text wins, so a list or a heading inside a tagged passage does not cut it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..text import Range, between
from .blocks import FILE, LONGEST_NAME, NOUNS, SHORTEST_PASSAGE, Block, Fields, block_of, is_identifying
from .structured import elements_in, leading_records, records_in_prose

_LINE = r"^[ \t#*=>-]{0,40}+(?:[A-Z][a-z]{1,20}: )??"
_CLOSE = r"[\])】*]{0,3}+(?=[ \t]*+(?:[:：.(|=–—-]|\r?$)|(?<=[\])】*]))"
_NUMBERED = rf"[\[(【]?(?:search )?(?P<word>{NOUNS})[ _#\[]{{0,2}}(?P<id>\d{{1,4}}+){_CLOSE}"
_BRACKETED = r"[\[【]{1,2}(?:\^|\w{1,12}: ?)?(?P<id>\d{1,4}+)[\]】]{1,2}+(?!\()"
_LABELS = (
    # Source 2:
    (re.compile(_LINE + _NUMBERED, re.MULTILINE | re.IGNORECASE), 1),
    # [2]
    (re.compile(_LINE + _BRACKETED, re.MULTILINE), 1),
    # [kb-7], or [id: 2 | title: Fees]
    (re.compile(r"^[ \t#*=>-]{0,40}+\[(?P<head>[^\[\]\n]{2,200}+)\](?!\()", re.MULTILINE), 2),
)
"""Patterns for a passage's first line, each with the fewest matches that make a layout."""
# Quelle 2:
_OTHER_LABEL = re.compile(
    rf"^[ \t#*=>-]{{0,40}}+(?P<word>[^\W\d_]{{2,20}}+) ?#?(?P<id>\d{{1,3}}+){_CLOSE}", re.MULTILINE
)
# 2. or 2)
_ITEM = re.compile(r"^(?P<id>\d{1,3})[.)] ", re.MULTILINE)
# ## Fees, or === Fees
_HEADING = re.compile(r"^(#{1,6}) ++(?=\S)|^[=-]{3,40}+ ++(?=\w)", re.MULTILINE)
# --- or </context>
_RULE = re.compile(r"^[ \t]*+(?:[-=*_]{3,}+|</\w{1,40}>)[ \t\r]*+$", re.MULTILINE)
_RULE_ABOVE = re.compile(r"^[-=*_]{3,}+(?=(\r?\n\s{0,40}+)\w)", re.MULTILINE)
# Source: fees.pdf
_FIELD = re.compile(r"^[ \t*-]{0,40}+([A-Za-z][\w -]{0,30}?)\**[:=]\**[ \t]*+(\S[^\n]*+)\n?", re.MULTILINE)
_HEAD_PARTS = re.compile(r"\s[|–—-]\s|[()|\[\]]|[,;] (?=[\w ]{1,20}[:=])")
# (fees.pdf) or fees.pdf:
_NAMED_START = re.compile(r"\(([^()\n]{1,200}+)\):?|([^\s:]{1,200}+):(?= )")
_QUESTION = re.compile(r"^[ \t#*]{0,40}+(?:user )?(?:question|query)\b[*]*:", re.MULTILINE | re.IGNORECASE)


class Layout(NamedTuple):
    """The passages that were found in a text."""

    blocks: Sequence[Block] = ()
    is_list: bool = False
    """Every block is a passage, so an answer can cite them by counting."""
    word: str = ""
    """What stands before each number, such as "Source"."""


def layout_of(text: str) -> Layout:
    """The passages of a text, in order and without overlap. It takes linear time."""
    return next((layout for layout in _layouts(text) if layout.blocks), Layout())


def _layouts(text: str) -> Iterator[Layout]:
    """The text in each layout that it may have, the most explicit first. One that does not fit is empty."""
    yield Layout(*leading_records(text))
    yield _tagged_and_labelled(text)
    yield Layout(records_in_prose(text), is_list=True)
    yield Layout(_with_fields(text), is_list=True)
    others = list(_OTHER_LABEL.finditer(text))
    yield _labelled(text, [label for label in others if label["word"] == others[0]["word"]], fewest=2)
    yield _labelled(text, _long_items(text), fewest=2)
    yield Layout(_sections(text))
    yield Layout(_separated(text))


def _tagged_and_labelled(text: str) -> Layout:
    """Find passages in XML tags, and labelled passages between the tags.

    A prompt may tag its tools or its examples, and number its passages.
    """
    blocks: list[Block] = []
    word, start = "", 0
    for element in (*elements_in(text), None):
        prose = text[start : element.start if element else len(text)]
        found = (_labelled(prose, list(pattern.finditer(prose)), fewest) for pattern, fewest in _LABELS)
        layout = next((layout for layout in found if layout.blocks), Layout())
        word = word or layout.word
        for first, last, (a, b), ids, names in layout.blocks:
            blocks.append(Block(start + first, start + last, (start + a, start + b), ids, names))
        if element:
            blocks.append(element)
            start = element.end
    return Layout(blocks, True, word)


def _labelled(text: str, labels: Sequence[re.Match[str]], fewest: int) -> Layout:
    """Blocks that each open with a label, such as `[2]`, `[kb-7]` or `Source 2:`."""
    if len(labels) < fewest:
        return Layout()
    above = [_metadata_start(text, *gap) for gap in _gaps_before(labels)]
    # LlamaIndex writes a node's metadata before its label.
    is_above = above[0] < labels[0].start() or not _naming_lines(text[labels[-1].end() :])
    starts = above if is_above else [label.start() for label in labels]
    blocks = []
    for label, start, end in zip(labels, starts, _ends_of(text, starts, labels[-1].end()), strict=True):
        groups = label.groupdict()
        fields, body = _head(text, label.end(), end)
        own = [("id", groups["id"])] if "id" in groups else _head_fields(groups["head"], "id")
        fields = [*own, *fields, *_FIELD.findall(text, start, label.start())]
        blocks.append(block_of(start, end, (body, end), fields))
    return Layout(blocks, True, labels[0].groupdict().get("word", ""))


def _gaps_before(matches: Sequence[re.Match[str]]) -> list[Range]:
    """For each match, the range between the previous match and it."""
    return between((match.span() for match in matches), 0, matches[-1].end())[:-1]


def _metadata_start(text: str, earliest: int, label: int) -> int:
    """The start of the lines of metadata that stand right before a label. If there are none, at `label`."""
    earliest = max(earliest, label - 1000)
    end = earliest + len(text[earliest:label].rstrip())
    start = _fields_above(text, earliest, end)
    return start if _naming_lines(text[start:end]) else label


def _fields_above(text: str, earliest: int, position: int) -> int:
    """The start of the unbroken run of field lines that ends at `position`."""
    lines = list(_FIELD.finditer(text, earliest, position))
    while lines and lines[-1].end() == position:
        position = lines.pop().start()
    return position


def _naming_lines(text: str) -> list[re.Match[str]]:
    """The lines that give an id, a title, a file or an address, such as `Source: fees.pdf`."""
    return [line for line in _FIELD.finditer(text) if is_identifying(line[1])]


def _ends_of(text: str, starts: Sequence[int], last_head: int) -> list[int]:
    """Where each block ends: at the next one's start, and the last before a closing rule or the question."""
    ends = [len(text)]
    if rules := list(_RULE.finditer(text, last_head)):
        ends.append(rules[-1].start())
    if not _QUESTION.search(text, starts[0], starts[-1]) and (asked := _QUESTION.search(text, last_head)):
        ends.append(asked.start())
    if text.rstrip().endswith(("?", "？")):
        ends.append(text.rstrip().rfind("\n\n"))
    return [*starts[1:], min(end for end in ends if end >= last_head)]


def _head(text: str, position: int, end: int) -> tuple[Fields, int]:
    """The fields that name a block, from its first line and the lines below, and where its body starts."""
    line, _, below = text[position : min(end, position + 1000)].partition("\n")
    rest = line.lstrip(" \t:：.|*=–—-")
    position += len(line) - len(rest)
    fields: Fields = []
    is_title = len(rest) <= LONGEST_NAME and not rest.rstrip().endswith((".", "。", "!"))
    if is_title and below.strip() and (not rest.strip() or not below[0].islower() or _FIELD.match(below)):
        fields, position = _head_fields(rest.rstrip(" \t\r:*=#-"), "title"), position + len(rest) + 1
        while (field := _FIELD.match(text, position, end)) and len(field[0]) < 2 * LONGEST_NAME:
            if not is_identifying(field[1]):
                break
            fields.append((field[1], field[2]))
            position = field.end()
    elif (named := _NAMED_START.match(rest)) and (named[1] or FILE.fullmatch(named[2])):
        fields, position = _head_fields(named[1] or named[2], "title"), position + named.end()
    return fields, position


def _head_fields(head: str, default: str) -> Fields:
    """Parse a header such as `Fees (fees.pdf)` or `id: 3 | title: Fees` into fields.

    `default` is the key for a first part that is a single word and has no key.
    """
    fields: Fields = []
    for part in filter(None, map(str.strip, _HEAD_PARTS.split(head))):
        field = _FIELD.fullmatch(part)
        if FILE.fullmatch(part) and not (field and is_identifying(field[1])):
            fields.append(("file", part))
        elif field and re.fullmatch(NOUNS, field[1], re.IGNORECASE):
            fields.append(("source", field[2]))
        elif field and (fields or is_identifying(field[1])):
            fields.append((field[1], field[2]))
        else:
            fields.append((default if " " not in part and not fields else "title", part))
    return fields


def _with_fields(text: str) -> list[Block]:
    """Passages that each have a line such as `Source: fees.pdf`, above them or below."""
    named = _naming_lines(text)
    keys = [line[1] for line in named]
    key = next((key for key in list(dict.fromkeys(keys))[:20] if keys.count(key) > 1), None)
    leading = [line for line in named if line[1] == key or (key is None and FILE.fullmatch(line[2].strip()))]
    if not leading:
        return []
    if _stands_below(text, leading[-1]):
        limits = [*(line.start() for line in leading[1:]), len(text)]
        ends = [
            max(line.end(), text.find("\n\n", line.end() - 1, limit))
            for line, limit in zip(leading, limits, strict=True)
        ]
        starts = [text.rfind("\n\n", 0, leading[0].start()) + 1, *ends[:-1]]
    else:
        starts = [_paragraph_start(text, *gap) for gap in _gaps_before(leading)]
        ends = _ends_of(text, starts, leading[-1].end())
    ranges = zip(starts, ends, strict=True)
    return [block_of(start, end, (start, end), _FIELD.findall(text, start, end)) for start, end in ranges]


def _stands_below(text: str, line: re.Match[str]) -> bool:
    """Whether a field's line ends a paragraph of prose, so that it names the passage above it."""
    above = text[: max(0, line.start() - 1)].rpartition("\n")[2].strip()
    below = text[line.end() :].partition("\n")[0].strip(" -=\r")
    is_prose = above and not (above.endswith(":") or _RULE.fullmatch(above) or _FIELD.fullmatch(above))
    return bool(is_prose) and not below


def _paragraph_start(text: str, earliest: int, line: int) -> int:
    """Where a passage starts: at the line that names it, or at other fields directly above that line."""
    start = _fields_above(text, earliest, line)
    # Fields that reach up to the previous passage's name belong to that passage.
    return line if 0 < start == earliest else start


def _long_items(text: str) -> list[re.Match[str]]:
    """The items of the last numbered list that starts at 1 and whose items are long enough to be passages."""
    lists: list[list[re.Match[str]]] = []
    for item in _ITEM.finditer(text):
        if item["id"] == "1":
            lists.append([item])
        elif lists and int(item["id"]) == len(lists[-1]) + 1:
            lists[-1].append(item)
    for items in reversed(lists):
        if items[-1].end() - items[0].end() > SHORTEST_PASSAGE * (len(items) - 1):
            return items
    return []


def _sections(text: str) -> list[Block]:
    """Find passages under headings, at the highest heading level that occurs more than once."""
    levels: dict[int, list[re.Match[str]]] = {}
    for heading in _HEADING.finditer(text):
        levels.setdefault(len(heading[1] or ""), []).append(heading)
    headings = next((levels[level] for level in sorted(levels) if len(levels[level]) > 1), [])
    return _titled(text, [heading.span() for heading in headings])


def _separated(text: str) -> list[Block]:
    """Find passages between rules such as `---`. Only those that open with a title count."""
    heads = [(rule.end(), rule.end() + len(rule[1])) for rule in _RULE_ABOVE.finditer(text)]
    return [block for block in _titled(text, heads) if block.names] if len(heads) > 1 else []


def _titled(text: str, heads: Sequence[Range]) -> list[Block]:
    """Make a block for each of `heads`, which gives the start of the block and the start of its title."""
    if not heads:
        return []
    ends = _ends_of(text, [start for start, _ in heads], heads[-1][1])
    found = [(start, end, *_head(text, title, end)) for (start, title), end in zip(heads, ends, strict=True)]
    return [block_of(start, end, (body, end), fields) for start, end, fields, body in found]
