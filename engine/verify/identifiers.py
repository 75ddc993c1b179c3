"""The exact check of an answer's links, e-mail addresses and identifiers, which must occur in the request."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

_REFERENCE = re.compile(
    r"""(?:https?://|\bwww\.)(?P<host>[a-z\d.-]++)(?::\d+)?(?P<path>[/?][!#-&+-;=?-Z_a-z~]*+)?
      | (?<![a-z\d._+-])[a-z\d._+-]{1,64}+@(?P<domain>[a-z\d-]++(?:\.[a-z\d-]++)++)
      | (?<![a-z\d_#-])(?:\#|[a-z]{1,12}+[_-]?)(?:[a-z\d]{1,12}[_-]){0,3}(?P<digits>\d{4,40})[a-z\d]*+""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_PLACEHOLDERS = (".localhost", ".example.com", ".example.net", ".example.org")
"""The hosts that are reserved for examples."""
_ARGUMENT = re.compile(r"(?!\d{1,2}0+\Z)[\d-]{5,}")
_WORD_START = re.compile(r"(?<![a-z\d-])|(?<=\\[nrt])|(?<=\\u[a-f\d]{4})|(?<=%[a-f\d]{2})")
"""Matches where a word starts in lower-case text, also right after one of JSON's or a URL's escapes."""
_DATE = re.compile(r"\d{4}-\d\d(?:-\d\d)?")


class Invented(NamedTuple):
    """A link, e-mail address or identifier that is in the answer but not in the evidence."""

    start: int
    end: int
    kind: Literal["identifier", "link", "local link"]
    """A local link is on a host that the request names, so it cannot be general knowledge."""


class References:
    """The text of a request and its evidence, in which links and identifiers are looked up."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts

    def invented(self, text: str) -> Iterator[Invented]:
        """The links, addresses and identifiers of `text` that the request lacks."""
        for match in _REFERENCE.finditer(text):
            start, written = match.start(), match[0].rstrip(".,;:!?_")
            host = (match["host"] or match["domain"] or "").lower().rstrip(".").removeprefix("www.")
            if match["host"]:
                is_known = self._has_link(host, (match["path"] or "").lower())
            elif match["digits"]:
                is_known = self._has_digits(match["digits"])
            else:
                is_known = self._has_name(written.lower())
            if is_known:
                continue
            if not host:
                yield Invented(start, start + len(written), "identifier")
            elif self._has_name(host):
                yield Invented(start, start + len(written), "local link")
            elif not f".{host}".endswith(_PLACEHOLDERS):
                yield Invented(start, start + len(written), "link")

    def has_start(self, written: str) -> bool:
        """Whether something in the request begins so, as it does if the token limit cut a right one off."""
        return written.lower() in self._haystack

    def lacks_argument(self, value: str) -> bool:
        """Whether a tool call's argument is an identifier that the request lacks.

        A round number or a date is the model's to choose, and does not count.
        """
        if _ARGUMENT.fullmatch(value) and not _DATE.fullmatch(value):
            return not self._has_digits(max(value.split("-"), key=len))
        match = _REFERENCE.fullmatch(value)
        return bool(match and match["digits"]) and any(self.invented(value))

    def _has_link(self, host: str, path: str) -> bool:
        """Whether the text has this link, or its parts: a host and a path, or a pattern and an identifier."""
        path = path.partition("#")[0].rstrip(".,;:!?_/")
        if host and not self._has_name(host):
            return False
        if not path or any(self._uncut(path)):
            return True
        cut = max(path.rfind("/"), path.rfind("=")) + 1
        pattern, identifier = host + path[:cut], path[cut:]
        has_pattern = pattern in self._haystack and any(map(str.isdigit, identifier))
        return has_pattern and any(self._uncut(identifier))

    def _has_name(self, name: str) -> bool:
        """Whether the text has this host or e-mail address whole: `mybank.com` does not hold `bank.com`."""
        return any(_WORD_START.match(self._haystack, match.start()) for match in self._uncut(name))

    def _uncut(self, part: str) -> Iterator[re.Match[str]]:
        """The places where the text has `part`, and no letter or digit follows it."""
        return re.finditer(rf"{re.escape(part)}(?![a-z\d])", self._haystack, re.ASCII)

    def _has_digits(self, digits: str) -> bool:
        """Whether the text has these digits, with or without separators between them.

        A number that lacks its last few digits is another number. But the end of a card's number, or the
        start of a long hash, is a usual way to name it.
        """
        ending = r"(?!\d{1,3}\b)" if len(digits) < 40 else ""
        return re.search("[ ,.-]?".join(digits[:40]) + ending, self._haystack) is not None

    @cached_property
    def _haystack(self) -> str:
        return "\n".join(self._texts).lower().replace("\\/", "/")
