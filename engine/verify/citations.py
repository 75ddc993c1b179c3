"""Pairs an answer's citation marks with the words that they refer to, and compares those with the chunks.

Word overlap only picks the doubtful citations. The checker decides whether a chunk supports a sentence.
"""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..text import Range, masked, sentence_ends
from .catalog import Chunk, Chunks, terms_of
from .corpus import OPAQUE
from .marks import LABEL, Mark, Reference

DOUBTFUL = 0.3
"""The least `CitationMatch.doubt` at which the checker reads a citation again."""
OUTMATCHED = 0.5
"""The `CitationMatch.doubt` above which the rival chunk fits the words better than the cited ones."""
MOST_BACKED = 12
"""The most sentences that a closing list of sources can refer to."""

_STOP = re.compile(r"[.!?。！？؟।][\"'”’)*_]{0,3}[ \t]{0,3}\Z")
_NEXT_SENTENCE = re.compile(r"[.。]?(?:[ \t]*+(?:\n|\Z)|(?P<inline>(?=[ \t]*+[^\sa-zß-öø-ÿа-яё,;:])))")
_BETWEEN_MARKS = re.compile(r"[ \t,;&()]{0,8}+(?:and )?")
_ONLY_LABEL = re.compile(rf"[\W_]*+(?:\d{{1,2}}\. ++)?(?:{LABEL}[\W_]*+)?(?:and\W*+)?")


class Citation(NamedTuple):
    """A group of adjacent citation marks, and the words that they refer to."""

    references: Sequence[Reference]
    """The references of all the marks, whose chunks count as evidence together."""
    choices: Sequence[tuple[Range, Range]]
    """The ranges that the marks may refer to, each with its sentence. Support for any one is enough."""

    @property
    def chunks(self) -> Chunks:
        return tuple(dict.fromkeys(chunk for each in self.references for chunk in each.chunks))


class CitationMatch(NamedTuple):
    """How well the cited chunks match some words, compared with the other chunks."""

    doubt: float | None
    """Of the words that only one side has, the rival's share. None if no chunk has any of the words."""
    rival: Chunk | None
    """The chunk that has most of what the cited ones lack."""


def citations_in(text: str, start: int, end: int, marks: Sequence[Mark]) -> Iterator[Citation]:
    """The citations of `text[start:end]`, whose marks are given."""
    blanks = [each for mark in marks for each in mark.ranges()]
    runs = _runs(text, [mark for mark in marks if mark.form != "entry"])
    starts = [run.start for run in runs]
    said: list[Range] = []
    for sentence in _sentences(text, start, end, marks, runs):
        own = runs[bisect_left(starts, sentence[0]) : bisect_left(starts, sentence[1])]
        bare = masked(text, blanks, " ", *sentence)
        if not _ONLY_LABEL.fullmatch(bare):
            said.append(sentence)
            # Marks before a closing colon are meant for the lines below.
            if own and bare[own[-1].end - sentence[0] :].strip(" *)\r\n") == ":":
                del own[-1]
            if own:
                yield from _in_sentence(own, sentence, bare)
        elif own and not start and 0 < len(said) <= MOST_BACKED:
            yield Citation(_references(own), [(each, each) for each in said])


def _runs(text: str, marks: Iterable[Mark]) -> list[Mark]:
    """Joins the marks that stand side by side."""
    runs: list[Mark] = []
    for mark in marks:
        last = runs[-1] if runs and "around" not in (runs[-1].form, mark.form) else None
        if last and _BETWEEN_MARKS.fullmatch(text, last.end, mark.start):
            last.references.extend(mark.references)
            runs[-1] = last._replace(end=mark.end)
        else:
            runs.append(mark._replace(references=[*mark.references]))
    return runs


def _sentences(text: str, start: int, end: int, marks: Sequence[Mark], runs: Sequence[Mark]) -> list[Range]:
    """Split into sentences, never inside a mark. Marks after a full stop belong to the sentence before."""
    prose = masked(text, [mark[:2] for mark in marks], "X", start, end)
    cuts = {start + cut for cut in sentence_ends(prose)}
    for run in runs:
        stop = _STOP.search(text, max(start, run.start - 7), run.start)
        following = _NEXT_SENTENCE.match(text, run.end, end)
        is_words = run.form == "words" and following and following["inline"] is not None
        if stop and following and not is_words and run.form != "around":
            cuts.difference_update(range(stop.start(), following.end()))
            cuts.add(following.end())
        elif run.form == "around" and run.own and _STOP.search(text, run.own[1] - 4, run.own[1]):
            cuts.add(run.end)
    return [(a, b) for a, b in pairwise(sorted({start, *cuts, end})) if text[a:b].strip()]


def _in_sentence(runs: Sequence[Mark], sentence: Range, bare: str) -> Iterator[Citation]:
    """The citations of one sentence.

    A mark refers to the words since the previous mark. If the sentence opens with a source or speaks of one,
    all its marks refer to the whole sentence.
    """
    start, end = sentence

    def has_words(first: int, last: int, fewest: int = 1) -> bool:
        return len(_content_words(bare[first - start : last - start])) >= fewest

    if all(run.form == "around" for run in runs):
        yield from (Citation(run.references, [(run.own or sentence, sentence)]) for run in runs)
    elif has_words(runs[0].end, end) and (runs[0].form == "words" or not has_words(start, runs[0].start, 2)):
        yield Citation(_references(runs), [(sentence, sentence)])
    else:
        for position, run in zip((start, *(run.end for run in runs)), runs, strict=False):
            sides = [(position, run.end), *([(run.end, end)] if run is runs[-1] else [])]
            if choices := [(side, sentence) for side in sides if has_words(*side)]:
                yield Citation(run.references, choices)


def _references(runs: Iterable[Mark]) -> list[Reference]:
    return [each for run in runs for each in run.references]


def compare(said: str, cited: Chunks, read: Iterable[Chunk]) -> CitationMatch:
    """Compare the words of `said` with the cited chunks and with their best rival.

    The rival is sought in `read`, the chunks that the checker read `said` against.
    """
    wanted = terms_of(said)
    own = frozenset().union(*(wanted & chunk.terms for chunk in cited))
    others = {chunk: wanted & chunk.terms for chunk in read if chunk not in cited}
    holders = Counter(term for terms in (own, *others.values()) for term in terms)
    if not holders:
        return CitationMatch(None, None)

    def weight(terms: Iterable[str]) -> float:
        return math.fsum(1 / holders[term] for term in terms)

    rival = max(others, key=lambda chunk: weight(others[chunk] - own), default=None)
    gain = weight(others[rival] - own) if rival else 0
    doubt = gain / (gain + weight(own - others[rival])) if rival and gain else 0.0
    content = _content_words(said)
    # If the cited chunks have few of the words, as in a translation, only the checker can tell.
    is_opaque = len(own & content) < OPAQUE * len(content)
    return CitationMatch(max(doubt, DOUBTFUL) if is_opaque else doubt, rival if gain else None)


def weakest(said: str, references: Sequence[Reference]) -> Reference:
    """The reference to blame when several fail together: the one whose chunks have fewest of the words."""
    wanted = terms_of(said)
    return min(references, key=lambda each: max(len(wanted & chunk.terms) for chunk in each.chunks))


def _content_words(text: str) -> set[str]:
    return {term for term in terms_of(text) if " " not in term}
