"""Words and sentences, by rules that are cheap enough for every request."""

import re

WORD = re.compile(r"\d+(?:[.,:/]\d+)+|[^\W_]+(?:['’][^\W_]+)*")

STOP_WORDS = frozenset(
    """a about above after again against all also am an and any are as at be because been before being
    below between both but by can could did do does doing down during each few for from further had has
    have having he her here hers herself him himself his how i if in into is it it's its itself just may
    me might more most must my myself of off on once only onto or other our ours out over own same shall
    she should so some such than that that's the their theirs them themselves then there these they this
    those through to too under until up upon us very was we were what when where which while who whom
    whose why will with within would you your yours""".split()  # noqa: SIM905
)

_ABBREVIATION = re.compile(
    r"(?:\b(?:[A-Z]|Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Col|Capt|Lt|Rev|No|Inc|Ltd|Co|vs|c|ca|e\.g|i\.e)"
    r"|(?:^|\n)[ \t]*\d{1,2})\Z"
)
_SENTENCE_END = re.compile(r"[.!?][\"'”’)\]*]{0,3}(?=\s+[^\sa-z])|[。！？]|\n")


def sentence_ends(text: str, start: int = 0) -> list[int]:
    """Where sentences end after `start`. An end is only known once the next sentence has begun."""
    ends = []
    for match in _SENTENCE_END.finditer(text, start):
        stop = match.start()
        if text[stop] != "." or not _ABBREVIATION.search(text, max(0, stop - 8), stop):
            ends.append(match.end())
    return ends


def sentences(text: str) -> list[tuple[int, int]]:
    """The range of each sentence, without the white space around it."""
    ranges = []
    start = 0
    for end in (*sentence_ends(text), len(text)):
        piece = text[start:end]
        if bare := piece.strip():
            first = start + len(piece) - len(piece.lstrip())
            ranges.append((first, first + len(bare)))
        start = end
    return ranges
