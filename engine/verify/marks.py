"""Finds the citation marks in an answer, and the chunks that each names.

Much text only looks like a mark, so a mark counts only if it names a chunk or is clearly meant to.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from ..text import Range, between, function_words
from .blocks import FILE, NOUNS, SOURCE_WORDS, is_identifying
from .catalog import Catalog, Chunks
from .structured import attributes_of

MOST_MARKS = 500
"""The most marks that are read in one pass over an answer."""
LONGEST_RANGE = 30
"""The most numbers in a range such as `[1-3]`."""
MARK_OPENERS = "[【(（<\\"
"""The characters that can open a mark such as `[1]`, `(Source 2)` or `<cite>`."""
LABEL = r"(?i:sources?|references?|citations?)"

_CODE = (
    r"^[ \t]*+(?P<fence>```|~~~)(?s:.*?)(?:^[ \t]*+(?P=fence)|\Z)",
    r"``[^\n]{1,400}?``|`[^`\n]{1,400}+`",
    r"\$\$[^$]{1,2000}+\$\$|\$(?=[^\s\d])[^$\n]{1,200}+(?<!\s)\$(?!\d)",
    r"\\\([^\n]{1,200}?\\\)|\\\[(?!\d{1,3}\\\])(?s:.{1,400}?)\\\]",
)
_SPELLINGS = (
    f"(?P<code>{'|'.join(_CODE)})",
    # [^1]: fees.pdf
    r"^[ \t*-]{0,8}+\[(?P<note>\^?\d{1,3})\]:?[ \t]++(?P<meaning>[^\n]{1,400}+)",
    # [Fees](https://example.com/fees)
    r"(?<!!)\[{1,2}+(?P<title>[^\[\]\n]{1,200}+)\]{1,2}+"
    r'\((?P<url>(?:[^\s()]|\([^\s()]{0,200}+\)){1,2000}+)(?: "[^"\n]{0,200}+")?\)',
    # <cite id="2">words</cite>
    r"<(?P<tag>cite|citation|ref|source|sup)(?P<attributes> [^<>\n]{0,400}+)?>"
    r"(?:(?P<inner>[^<]{1,2000}+)</(?P=tag)>)?",
    # [1, 2], [[1]] and 【1】
    r"(?:(?P<double>\[\[)|\\?[\[【])(?P<square>[^\[\]【】\n\\]{1,200}+)(?(double)\]\]|\\?[\]】])",
    # (Source: fees.pdf)
    r"[(（](?P<round>[^()（）\[\n]{1,200}+)[)）]",
    # Sources: fees.pdf, terms.pdf, or a list of them below
    rf"(?:^|(?<=[.!?] ))[*_#>—– -]{{0,8}}+{LABEL}[*_]{{0,2}}+:[*_]{{0,2}}+"
    r"(?P<listed> [^\[<\n]{1,400}+$| {0,4}+(?:\n{1,2}+(?:[-*]|\d{1,2}\.) [^\[<\n]{1,200}+$){1,30}+)",
    # Documents 2 and 3
    rf"\b(?i:{SOURCE_WORDS})s? #?\d{{1,2}}+(?:(?:, |,? and )\d{{1,2}}+(?![.,]?\d)){{0,9}}(?![.,:-]?\w)",
)
_MARK = re.compile("|".join(_SPELLINGS), re.MULTILINE)
_PREFIX = re.compile(
    rf"[ *_]*+(?:(?:see|per|from) )?(?:(?P<label>{LABEL}|{SOURCE_WORDS}|cite|ref|id|file): *+)?", re.I
)
_SEPARATOR = re.compile(r"\n++(?:[-*]|\d{1,2}\.) |[,;，、|()\[\]]| [–—-] | and | & |: ")
_NUMBERS = re.compile(
    r"(?:(?P<word>[^\W\d_]{1,20}?)s?[ _:]{0,2})?[#^]?(?P<first>\d{1,4})(?: ?[-–] ?(?P<last>\d{1,3}))?(?:†.*)?"
)
_BEFORE_NUMBER = {*NOUNS.split("|"), "ref", "cite", "id"}
_PLACE_IN_SOURCE = re.compile(r"(?:[^\W\d]{1,10}\.?|§) ?\d[\d.–-]*")
_NAME_BEFORE = re.compile(r"[\w.]{0,40}\Z")
_CLAUSE_END = re.compile(r"[*_]{0,2}+(?:[.,;:!?](?!\w)|[\[\n]| ?\||\Z)")

Sureness = Literal["mention", "brackets", "label"]
"""How clearly some text is meant as a citation.

In a `mention`, which has neither square brackets nor a label such as "Source:", a bare number or a title is
not taken for one.
"""


class Reference(NamedTuple):
    """One chunk's number or name in a mark."""

    start: int
    end: int
    chunks: Chunks
    """The chunks that it names, as several may share a name. Empty if the request has no such source."""


class Mark(NamedTuple):
    """A citation mark in an answer, such as `[1, 2]` or `(Source: fees.pdf)`."""

    start: int
    end: int
    references: list[Reference]
    form: Literal["aside", "words", "around", "entry"] = "aside"
    """How the mark relates to its sentence.

    - `aside`: it stands apart from the words, as `[1]` does.
    - `words`: it is read as part of the sentence, as a link or "Document 2" is.
    - `around`: it is a tag around the words that it is for.
    - `entry`: it is a footnote's definition, or lists a source that cannot be identified. It only has to name
      a chunk that exists.
    """
    own: Range | None = None
    """The answer's own words inside the mark, which the checker judges like any other."""

    def ranges(self) -> list[Range]:
        """The ranges of the mark's own characters, without the answer's words inside it."""
        if self.own is None:
            return [(self.start, self.end)]
        return [(self.start, self.own[0]), (self.own[1], self.end)]


def marks_in(text: str, start: int, end: int, catalog: Catalog) -> list[Mark]:
    """The marks of `text[start:end]`, which must not start inside code."""
    if not catalog.chunks:
        return []
    reader = _MarkScanner(text, start, end, catalog)
    marks = list(islice(reader.marks(), MOST_MARKS))
    # Footnotes at the end of an answer define what its numbers mean, so the marks are read a second time.
    return list(islice(reader.marks(), MOST_MARKS)) if reader.notes else marks


class _MarkScanner:
    """Scans an answer for citation marks, and resolves them against the catalog."""

    def __init__(self, text: str, start: int, end: int, catalog: Catalog) -> None:
        self._text, self._start, self._end, self._catalog = text, start, end, catalog
        self._counts_from_zero = _cites_zero(text, start, end)
        self._searches_left = 2 * MOST_MARKS
        self._last_end = -1
        self.notes: dict[int, Chunks] = {}
        """The chunks that the answer's own footnotes name, by number.

        Empty for a footnote that is a remark.
        """

    def marks(self) -> Iterator[Mark]:
        position = self._start
        while match := _MARK.search(self._text, position, self._end):
            if mark := self._mark(match):
                position = self._last_end = mark.end
                yield mark
            elif match["note"]:
                position = match.start("meaning")
            else:
                position = match.end() if match["code"] or match["url"] else match.start() + 1

    def _mark(self, match: re.Match[str]) -> Mark | None:
        if match["code"]:
            return None
        if match["note"]:
            return self._note(match)
        if match["url"]:
            return self._link(match)
        if match["tag"]:
            return self._tag(match)
        if match["square"]:
            return self._square(match)
        if match["round"]:
            return self._listing(match.span(), match.span("round"), "mention")
        if match["listed"]:
            return self._listing(match.span(), match.span("listed"), "label")
        mark = self._listing(match.span(), match.span(), "mention")
        if mark and (match[0][0].isupper() or all(each.chunks for each in mark.references)):
            return mark._replace(form="words")
        return None

    def _note(self, match: re.Match[str]) -> Mark | None:
        """Read a line that opens with `[1]`. It either defines that footnote, or is prose that cites it."""
        number = int(match["note"].lstrip("^"))
        parts = list(self._parts(*match.span("meaning"), "label", takes_numbers=False))
        references = [reference for _, reference in parts if reference]
        if references or match["note"].startswith("^"):
            self.notes[number] = tuple(chunk for each in references for chunk in each.chunks)
        if references:
            own = next(((start, match.end()) for (start, _), reference in parts if not reference), None)
            return Mark(*match.span(), references, "entry", own)
        start, end = match.span("note")
        return self._listing((start - 1, end + 1), (start, end), "brackets")

    def _link(self, match: re.Match[str]) -> Mark | None:
        """Read a Markdown link as a mark. A URL that names no chunk is left to the check of links."""
        by_title = self._listing(match.span(), match.span("title"), "brackets")
        if chunks := self._catalog.named(match["url"]):
            own = None if by_title and by_title.own is None else match.span("title")
            return Mark(*match.span(), [Reference(*match.span("url"), chunks)], "words", own)
        return by_title._replace(form="words") if by_title and "://" not in match["url"] else None

    def _tag(self, match: re.Match[str]) -> Mark | None:
        """Read a tag as a mark: `<cite>2</cite>`, `<cite id="2"/>` or `<cite id="2">words</cite>`."""
        offset = match.start("attributes")
        for key, (start, end) in attributes_of(match["attributes"] or ""):
            if is_identifying(key.removesuffix("s")) or re.fullmatch(SOURCE_WORDS, key):
                mark = self._listing(match.span(), (offset + start, offset + end), "label")
                if mark and match["inner"]:
                    form = "entry" if mark.form == "entry" else "around"
                    return mark._replace(form=form, own=match.span("inner"))
                return mark
        is_power = match["tag"] == "sup" and self._text[match.start() - 1 : match.start()].isalnum()
        if not match["inner"] or is_power:
            return None
        return self._listing(match.span(), match.span("inner"), "label")

    def _square(self, match: re.Match[str]) -> Mark | None:
        """Read square brackets as a mark, unless they hold an index, an interval or a list of values."""
        mark = self._listing(match.span(), match.span("square"), "brackets")
        if mark is None or "【" in match[0] or not re.fullmatch(r"[\d\s,.:;-]+", match["square"]):
            return mark
        if mark.own or self._is_index(match) or _follows_operator(self._text, mark.start):
            return None
        exist = [bool(each.chunks) for each in mark.references]
        if len(exist) == 1 or all(exist):
            return mark
        # Several numbers, of which some name no chunk, may be an interval: "It lies in [1, 7]."
        word = _name_before(self._text, mark.start - self._text.endswith(" ", 0, mark.start))
        is_interval = word.lower() in function_words()
        return mark if any(exist) and not is_interval else None

    def _is_index(self, match: re.Match[str]) -> bool:
        """Whether the brackets are an index, as in `rows[2]`.

        "Five euros[2]." is a citation, since it ends a clause after a plain word.
        """
        text, start = self._text, match.start()
        if text[start - 1 : start] == "]":
            return start != self._last_end
        name = _name_before(text, start)
        if not name or name.endswith(".") or name[0].isdigit() or not name.isascii():
            return False
        is_word = len(name) > 2 and name.isalpha() and (name[1:].islower() or name.isupper())
        return not (is_word and _CLAUSE_END.match(text, match.end(), self._end)) or self._is_given(f"{name}[")

    def _listing(self, whole: Range, content: Range, sureness: Sureness) -> Mark | None:
        """The mark that spans `whole`, if its `content` is a list of sources that opens with a reference."""
        prefix = _PREFIX.match(self._text, *content)
        assert prefix is not None
        sureness = "label" if prefix["label"] else sureness
        parts = list(self._parts(prefix.end(), content[1], sureness, takes_numbers=sureness != "mention"))
        if not (parts and parts[0][1]):
            return None
        references = [reference for _, reference in parts if reference]
        rest = [place for place, reference in parts if not reference]
        if not rest:
            return Mark(*whole, references)
        is_placed = all(_PLACE_IN_SOURCE.fullmatch(self._text, *place) for place in rest)
        return Mark(*whole, references, "aside" if is_placed else "entry", (rest[0][0], rest[-1][1]))

    def _parts(
        self, start: int, end: int, sureness: Sureness, takes_numbers: bool
    ) -> Iterator[tuple[Range, Reference | None]]:
        """Each part of a list of sources, with its reference if it is one.

        A title may hold commas, so the whole list is first tried as a single name.
        """
        text, catalog = self._text, self._catalog
        whole = _trimmed(text, start, end)
        name = text[slice(*whole)]
        if sureness != "mention" and not name.isdecimal() and (chunks := catalog.named(name)):
            yield whole, Reference(*whole, chunks)
            return
        separators = (separator.span() for separator in _SEPARATOR.finditer(text, start, end))
        for part in between(separators, start, end):
            first, last = _trimmed(text, *part)
            if first == last:
                continue
            numbers = _NUMBERS.fullmatch(text, first, last)
            if numbers and (self._gives_number(numbers) if numbers["word"] else takes_numbers):
                chunks, takes_numbers = self._numbered(numbers), True
            else:
                # After a name, a bare number is a page or a year.
                chunks, takes_numbers = self._named(text[first:last], sureness), False
            yield (first, last), None if chunks is None else Reference(first, last, chunks)

    def _gives_number(self, numbers: re.Match[str]) -> bool:
        """Whether text such as "Source 2" gives a chunk's number, and is not itself the id of a chunk."""
        word = numbers["word"].lower()
        is_known = word in self._catalog.words or word in _BEFORE_NUMBER
        return is_known and not self._catalog.with_id(numbers[0])

    def _numbered(self, numbers: re.Match[str]) -> Chunks | None:
        """The chunks that a number or a range names.

        Empty if they do not exist, and None if it is no citation.
        """
        catalog, first = self._catalog, int(numbers["first"])
        last = int(numbers["last"] or first)
        if not 0 <= last - first < LONGEST_RANGE or self.notes.get(first) == ():
            return None
        found = [
            (*catalog.with_id(str(number)), *self.notes.get(number, ()))
            or catalog.at(number + self._counts_from_zero)
            for number in range(first, last + 1)
        ]
        if all(found):
            return tuple(chunk for chunks in found for chunk in chunks)
        if not (catalog.is_numbered and 0 < first < 1000):
            return None
        if numbers["word"]:
            return None if self._is_given(numbers[0]) else ()
        written = self._text[numbers.start() - 1 : numbers.end() + 1]
        return None if not self._may_search() or catalog.quotes(written) else ()

    def _named(self, name: str, sureness: Sureness) -> Chunks | None:
        """The chunks that a name refers to.

        Empty if they do not exist, and None if it is no citation. A title that matches no chunk gives None,
        since it may be loosely quoted.
        """
        catalog, is_file = self._catalog, bool(FILE.fullmatch(name))
        if name.isdecimal():
            return None
        if (is_file or sureness != "mention") and (chunks := catalog.named(name)):
            return chunks
        if sureness == "mention" or not (is_file or catalog.looks_like_id(name)):
            return None
        # In a coding answer, a file in brackets is seldom a source.
        is_meant = sureness == "label" or not is_file or catalog.has_files
        return () if is_meant and not self._is_given(name.partition("#")[0].rpartition(" ")[2]) else None

    def _is_given(self, text: str) -> bool:
        """Whether the request has this text. Once the searches are used up, it is taken to have it."""
        return not self._may_search() or self._catalog.mentions(text)

    def _may_search(self) -> bool:
        """Use up one search, if any is left.

        Each search scans the whole request, so their number is bounded.
        """
        self._searches_left -= 1
        return self._searches_left >= 0


def _cites_zero(text: str, start: int, end: int) -> bool:
    """Whether the answer cites `[0]`, and so counts its sources from zero. Code and maths do not count."""
    return " [0]" in text[start:end] and any(
        text.endswith(" ", 0, match.start()) and not _follows_operator(text, match.start())
        for match in _MARK.finditer(text, start, end)
        if match["square"] == "0"
    )


def _name_before(text: str, position: int) -> str:
    """The word or dotted name that ends at `position`, if any."""
    return _NAME_BEFORE.findall(text, max(0, position - 40), position)[0]


def _follows_operator(text: str, position: int) -> bool:
    return text[max(0, position - 2) : position].removesuffix(" ").endswith(("=", "∈", "+", "×"))


def _trimmed(text: str, start: int, end: int) -> Range:
    part, marks = text[start:end], " \t\r\n*_`\"'“”<>"
    first = start + len(part) - len(part.lstrip(marks))
    return first, max(first, start + len(part.rstrip(f"{marks}.")))
