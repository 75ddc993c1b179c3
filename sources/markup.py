"""The text that a reader of HTML or Markdown sees."""

import re
from html.parser import HTMLParser

from ..engine.english import word_set

_UNSEEN = frozenset({"script", "style", "template", "noscript", "svg", "nav"})
_PARAGRAPHS = word_set(
    """address article aside blockquote div dl figure footer h1 h2 h3 h4 h5 h6 header hr main ol p pre section
    table title ul"""
)
_BREAKS = {"br": "\n", "li": "\n", "tr": "\n", "dt": "\n", "dd": " ", "td": " ", "th": " "}

_FRONT_MATTER = re.compile(r"\A---[ \t]*\n.*?\n---[ \t]*\n", re.S)
_LINK = re.compile(r"!?\[([^\[\]\n]{0,500})\]\([^()\n]{0,2000}\)")
_MARKS = re.compile(r"^ {0,3}(?:#{1,6} |> |```.*)|\*\*|`", re.M)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden = 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden += tag in _UNSEEN
        self.pieces.append("\n\n" if tag in _PARAGRAPHS else _BREAKS.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        self._hidden = max(0, self._hidden - (tag in _UNSEEN))
        self.pieces.append("\n\n" if tag in _PARAGRAPHS else "")

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.pieces.append(re.sub(r"\s+", " ", data))


def html_text(markup: str) -> str:
    reader = _Reader()
    reader.feed(markup)
    reader.close()
    return "".join(reader.pieces).strip()


def markdown_text(markup: str) -> str:
    return _MARKS.sub("", _LINK.sub(r"\1", _FRONT_MATTER.sub("", markup)))
