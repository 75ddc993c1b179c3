"""Finds the passages in a message by its layout, each with the id and the names that the message gives it.

The first layout that fits a text wins, so a list or a heading inside a tagged passage does not cut it.
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..text import Range, between, unescaped

SOURCE_WORDS = "source|document|doc|passage|chunk|excerpt|snippet"
"""What prompts and answers call a passage, as alternatives of a pattern."""
NOUNS = f"{SOURCE_WORDS}|result|reference|citation|context"
"""The same, and the words that mean a passage only in a label or a citation."""
FILE = re.compile(r"https?://\S+|\S.*\.(?:pdf|mdx?|txt|docx?|html?|csv|xlsx?|pptx?|rst|json|ya?ml)", re.I)
LONGEST_NAME = 200
SHORTEST_ITEM = 80
"""A numbered list whose items average fewer characters holds steps or rules, and not passages."""

_NAME_KEYS = ("title", "name", "file", "path", "source", "url", "uri", "link", "href")
"""The keys under which a passage's names stand, the most readable first."""
_KEY = re.compile(
    rf"(?:(?:{NOUNS}|ref|article|file|page)[ _-]?)?(?:id|(?P<name>{'|'.join(_NAME_KEYS)}))"
    r"|_id|index|ref|citation",
    re.IGNORECASE,
)

_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]{0,40}+)((?:\s[^<>]{0,1000}+)?)>")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]{1,40}+)\s*=\s*(?:"([^"]*+)"|'([^']*+)'|([^\s"'/]++))""")
_PASSAGE_TAG = re.compile(rf"(?:\w+[_-])?(?:{SOURCE_WORDS}|result|reference|article|hit)(?:_?\d+)?", re.I)
_CONTENT = re.compile(r"(?:\w+_)?(?:contents?|context|text|body|snippet)", re.IGNORECASE)
_HTML_TAGS = """a b i p h1 h2 h3 h4 h5 h6 div span li ul ol td th tr table form nav main button select script
style""".split()  # noqa: SIM905

_JSON_START = re.compile(r"""\s*+(?:\{\s*+["']|\[\s*+\{)""")
_LIST_START = re.compile(r"""\[\s{0,40}+(?:\{\s{0,40}+["']|Document\()""")
_TOKEN = re.compile(
    r"""(?:"(?P<double>(?:[^"\\\n]|\\.)*+)"?|'(?P<single>(?:[^'\\\n]|\\.)*+)'?|(?P<bare>[\w.-]++))"""
    r"(?P<is_key>[ \t]*+[:=])?|(?P<opens>[\[{(])|(?P<closes>[\]})])"
)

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
_ITEM = re.compile(r"^(?P<id>\d{1,3})[.)] ", re.MULTILINE)
_HEADING = re.compile(r"^(#{1,6}) ++(?=\S)|^[=-]{3,40}+ ++(?=\w)", re.MULTILINE)
_RULE = re.compile(r"^[ \t]*+(?:[-=*_]{3,}+|</\w{1,40}>)[ \t\r]*+$", re.MULTILINE)
_RULE_ABOVE = re.compile(r"^[-=*_]{3,}+(?=(\r?\n\s{0,40}+)\w)", re.MULTILINE)
# Source: fees.pdf
_FIELD = re.compile(r"^[ \t*-]{0,40}+([A-Za-z][\w -]{0,30}?)\**[:=]\**[ \t]*+(\S[^\n]*+)\n?", re.MULTILINE)
_HEAD_PARTS = re.compile(r"\s[|–—-]\s|[()|\[\]]|[,;] (?=[\w ]{1,20}[:=])")
_NAMED_START = re.compile(r"\(([^()\n]{1,200}+)\):?|([^\s:]{1,200}+):(?= )")
_QUESTION = re.compile(r"^[ \t#*]{0,40}+(?:user )?(?:question|query)\b[*]*:", re.MULTILINE | re.IGNORECASE)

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
    if _JSON_START.match(text):
        records, end = _records(text, 0)
        yield Layout(records, is_list=not (records and records[0].end == end))
    yield _tagged_and_labelled(text)
    yield Layout(_inner_records(text), True)
    yield Layout(_with_fields(text), True)
    others = list(_OTHER_LABEL.finditer(text))
    yield _labelled(text, [label for label in others if label["word"] == others[0]["word"]], 2)
    yield _labelled(text, _long_items(text), 2)
    yield Layout(_sections(text))
    yield Layout(_separated(text))


def _tagged_and_labelled(text: str) -> Layout:
    """Find passages in XML tags, and labelled passages between the tags.

    A prompt may tag its tools or its examples, and number its passages.
    """
    blocks: list[Block] = []
    word, start = "", 0
    for element in (*_elements(text), None):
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


def _block(start: int, end: int, body: Range, fields: Iterable[tuple[str, str]]) -> Block:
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


def attributes_of(text: str) -> Iterator[tuple[str, Range]]:
    """The key of each attribute in a tag's text, and where its value stands."""
    for match in _ATTRIBUTE.finditer(text):
        yield match[1], match.span(match.lastindex or 0)


def is_identifying(key: str) -> bool:
    """Whether a field or an attribute of this name holds an id, a title, a file or an address."""
    return _KEY.fullmatch(key) is not None


def _elements(text: str) -> list[Block]:
    """Find passages in XML elements, such as `<source id="1">` or a `<document>` with a `<title>`.

    Where they nest, the innermost counts.
    """
    blocks: list[Block] = []
    children: list[tuple[int, str, str]] = []
    content: Range = (0, 0)
    opened: dict[str, list[re.Match[str]]] = {}
    for tag in _TAG.finditer(text):
        name = tag[2]
        if not tag[1]:
            opened.setdefault(name, []).append(tag)
            continue
        if not opened.get(name):
            continue
        opening = opened[name].pop()
        start, inside = opening.start(), (opening.end(), tag.start())
        fields = [(key, html.unescape(opening[3][a:b])) for key, (a, b) in attributes_of(opening[3])]
        is_named = any(is_identifying(key) for key, _ in fields) and name not in _HTML_TAGS
        is_short = inside[1] - inside[0] <= LONGEST_NAME and text.find("<", *inside) < 0
        if not is_named and is_identifying(name) and is_short:
            children.append((start, name, html.unescape(text[slice(*inside)])))
        elif not is_named and _CONTENT.fullmatch(name):
            content = inside
        elif (is_named or _PASSAGE_TAG.fullmatch(name)) and not (blocks and blocks[-1].end > start):
            own: Fields = []
            while children and children[-1][0] > start:
                own.append(children.pop()[1:])
            body = content if start < content[0] else inside
            blocks.append(_block(start, tag.end(), body, [*fields, *reversed(own)]))
    return blocks if len(blocks) > 1 or any(block.ids or block.names for block in blocks) else []


class _Record(NamedTuple):
    """The range of a JSON record, and where its own values stand among all that were read."""

    start: int
    end: int
    values: slice


class _Open(NamedTuple):
    """A JSON bracket that is still open."""

    start: int
    is_list: bool
    values_before: int
    found_before: int
    records: list[_Record]
    """The records directly inside a list."""


def _records(text: str, position: int) -> tuple[list[Block], int]:
    """The records of the outermost lists in JSON or in Python literals, and where the data ends.

    It is parsed by hand, since no library gives offsets or reads JSON that was cut off.
    """
    values: list[tuple[str, int, int]] = []
    found: list[_Record] = []
    stack: list[_Open] = []
    key, end = "", len(text)
    for token in _TOKEN.finditer(text, position):
        if token["opens"]:
            stack.append(_Open(token.start(), token[0] == "[", len(values), len(found), []))
        elif token["closes"] and stack:
            closed = stack.pop()
            record = _Record(closed.start, token.end(), slice(closed.values_before, len(values)))
            # A list's records replace those found inside them, unless it has only one, which wraps them.
            if len(closed.records) > 1 or len(found) == closed.found_before:
                found[closed.found_before :] = closed.records
            if not stack:
                end = token.end()
                if not found and any(is_identifying(key) for key, *_ in values):
                    found = [record]
                break
            if stack[-1].is_list and not closed.is_list:
                stack[-1].records.append(record)
        elif not token["closes"]:
            group = next(name for name in ("double", "single", "bare") if token[name] is not None)
            if not token["is_key"] and token[group] not in ("None", "null"):
                values.append((key, *token.span(group)))
            key = token[group] if token["is_key"] else ""
    if stack and stack[0].records:
        found = stack[0].records
    return [_record(text, each.start, each.end, values[each.values]) for each in found], end


def _record(text: str, start: int, end: int, values: Sequence[tuple[str, int, int]]) -> Block:
    """The block for one JSON record. Its body is its longest value if that is prose, and else all of it."""
    key, first, last = max(values, key=lambda value: value[2] - value[1], default=("", start, start))
    body = (first, last) if last - first >= SHORTEST_ITEM or _CONTENT.fullmatch(key) else (start, end)
    fields = ((key, unescaped(text[a:b])) for key, a, b in values if is_identifying(key))
    return _block(start, end, body, fields)


def _inner_records(text: str) -> list[Block]:
    """Lists of records that stand amid prose."""
    blocks: list[Block] = []
    position = 0
    while opening := _LIST_START.search(text, position):
        found, position = _records(text, opening.start())
        blocks += found
    return blocks


def _labelled(text: str, labels: Sequence[re.Match[str]], fewest: int) -> Layout:
    """Blocks that each open with a label, such as `[2]`, `[kb-7]` or `Source 2:`."""
    if len(labels) < fewest:
        return Layout()
    above = [_metadata_start(text, *gap) for gap in _gaps_before(labels)]
    # LlamaIndex writes a node's metadata before its label.
    is_above = above[0] < labels[0].start() or not _naming_lines(text[labels[-1].end() :])
    starts = above if is_above else [label.start() for label in labels]
    blocks = []
    for label, start, end in zip(labels, starts, _next_starts(text, starts, labels[-1].end()), strict=True):
        groups = label.groupdict()
        fields, body = _head(text, label.end(), end)
        own = [("id", groups["id"])] if "id" in groups else _head_fields(groups["head"], "id")
        fields = [*own, *fields, *_FIELD.findall(text, start, label.start())]
        blocks.append(_block(start, end, (body, end), fields))
    return Layout(blocks, True, labels[0].groupdict().get("word", ""))


def _gaps_before(matches: Sequence[re.Match[str]]) -> list[Range]:
    """For each match, the range between the previous match and it."""
    return between((match.span() for match in matches), 0, matches[-1].end())[:-1]


def _metadata_start(text: str, earliest: int, label: int) -> int:
    """Where the lines of metadata begin that stand right before a label. Without any, the label's place."""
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


def _next_starts(text: str, starts: Sequence[int], last_head: int) -> list[int]:
    """Where each block ends. The last one stops before a closing rule or the question."""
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
        ends = _next_starts(text, starts, leading[-1].end())
    ranges = zip(starts, ends, strict=True)
    return [_block(start, end, (start, end), _FIELD.findall(text, start, end)) for start, end in ranges]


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
        if items[-1].end() - items[0].end() > SHORTEST_ITEM * (len(items) - 1):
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
    ends = _next_starts(text, [start for start, _ in heads], heads[-1][1])
    found = [(start, end, *_head(text, title, end)) for (start, title), end in zip(heads, ends, strict=True)]
    return [_block(start, end, (body, end), fields) for start, end, fields, body in found]
