"""A word index over a request's evidence: which windows match an answer, and which words it copies."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property

from ..text import WORD, Range, function_words, is_foreign, language_of, sentences, words
from .figures import KnownFigures, figures
from .reading import LONGEST_RUN, RUNS, Hint, Shown, Stretch
from .windows import Piece, Window, windows_of

FEWEST_WINDOWS = 3
MOST_WINDOWS = 12
"""The most windows that the checker reads for one stretch of an answer."""
RIVAL = 0.8
"""A window is read if it matches some sentence this well, as a share of that sentence's best match."""
QUESTION_WEIGHT = 0.3
OPAQUE = 0.35
"""If the evidence has less than this share of an answer's words, word overlap cannot pick the windows."""


def key_of(word: str) -> str:
    """A crude stem: a word's first five letters, which its other forms share in most languages."""
    return word.lower()[:5] if word.isalpha() else word.lower()


def keys_of(text: str) -> list[str]:
    return [key_of(word) for word in words(text)]


class Corpus:
    """Evidence cut into windows, and indexed by word."""

    def __init__(self, pieces: Sequence[Piece], windows: list[Window] | None = None) -> None:
        self.pieces = pieces
        self.windows = windows or windows_of(pieces)
        self._runs_in = cache(_runs_in)
        self._lines_in = cache(_lines_in)

    def bearing_on(self, text: str, question: str) -> list[Window]:
        """The windows to read beside `text`, in their order.

        These are the best matches of each sentence and of the question, and the latest tool result, whose
        failure may share no word with the answer.
        """
        if len(self.windows) <= FEWEST_WINDOWS:
            return self.windows
        keys = set(keys_of(text))
        is_opaque = sum(key in self._holders for key in keys) < OPAQUE * len(keys)
        chosen = dict.fromkeys(self._latest_result, math.inf)
        for query in (question, *(text[start:end] for start, end in sentences(text))):
            scores = self._scores(query).most_common(FEWEST_WINDOWS)
            for place, score in scores:
                if score >= RIVAL * scores[0][1]:
                    chosen[place] = chosen.get(place, 0) + score
        ranked = sorted(chosen, key=lambda place: -chosen[place])
        ranked += [place for place, _ in self._scores(f"{question} {text}").most_common(MOST_WINDOWS)]
        ranked += range(len(self.windows))[: -MOST_WINDOWS - 1 : -1]
        count = MOST_WINDOWS if is_opaque else min(max(len(chosen), FEWEST_WINDOWS), MOST_WINDOWS)
        return [self.windows[place] for place in sorted(list(dict.fromkeys(ranked))[:count])]

    def matching(self, query: str) -> list[Piece]:
        """The pieces of the windows that share a content word with `query`, best first."""
        telling = " ".join(word for word in words(query) if word not in function_words())
        return [piece for place, _ in self._scores(telling).most_common() for piece in self.windows[place]]

    def stretch(self, text: str, windows: Sequence[Window], tool: str = "") -> Stretch:
        """`text`, with what exact matching finds about its words and figures."""
        # Across languages no word is copied, and that says nothing.
        hints = [] if _is_translated(text, windows) else list(self._copied(text, windows))
        if figures(text):
            read = (
                piece.text for window in reversed(windows) for piece in reversed(window) if _counts(piece)
            )
            nearby = [each.value for piece in read for each in figures(piece) if not math.isnan(each.value)]
            found = self._ledger.standings(text, nearby)
            hints += [Hint(figure.start, figure.end, standing) for figure, standing in found]
        return Stretch(text, tuple(hints), tool)

    def prepare(self, text: str, question: str, tool: str = "") -> Shown:
        """What the checker reads for one stretch of an answer."""
        windows = self.bearing_on(text, question)
        return Shown(
            _is_english(windows, question, text), windows, question, self.stretch(text, windows, tool)
        )

    def slips(self, shown: Shown) -> list[Range]:
        """The ranges of a stretch's figures that are surely off by a factor of 1,000.

        Only English is checked, since other languages' digit separators are ambiguous.
        """
        absent = {hint[:2] for hint in shown.stretch.hints if hint.finding == "absent" and shown.is_english}
        found = self._ledger.slips(shown.stretch.text) if absent else ()
        return sorted(absent.intersection(figure[:2] for figure in found))

    def nearest(self, text: str, question: str, windows: Sequence[Window]) -> Piece | None:
        """The sentence or row of `windows` that shares most words with `text`, or None if none shares any.

        Words of the question count too, with less weight.
        """
        weights = dict.fromkeys(keys_of(question), QUESTION_WEIGHT) | dict.fromkeys(keys_of(text), 1.0)
        lines = [
            each for window in windows for each in self._lines_in(window) if each[0].text not in question
        ]
        counts = Counter(key for _, keys in lines for key in keys.intersection(weights))

        def score(keys: frozenset[str]) -> float:
            return sum(weights[key] * len(key) / counts[key] ** 0.5 for key in keys.intersection(weights))

        return max(lines, key=lambda line: score(line[1]))[0] if counts else None

    def _scores(self, query: str) -> Counter[int]:
        scores = Counter[int]()
        # A set's order would break ties differently in each process.
        for key in dict.fromkeys(keys_of(query)):
            places = self._holders.get(key, ())
            rarity = math.log((len(self.windows) + 1) / (len(places) + 0.5))
            for place in places:
                scores[place] += rarity  # pyright: ignore[reportArgumentType]
        return scores

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        """For each word, the places of the windows that have it."""
        holders = defaultdict(list)
        for place, window in enumerate(self.windows):
            for key in set(keys_of(_text_of(window))):
                holders[key].append(place)
        return holders

    @cached_property
    def _latest_result(self) -> list[int]:
        results = (
            place for place, window in enumerate(self.windows) if any(p.role == "tool" for p in window)
        )
        return list(results)[-1:]

    @cached_property
    def _ledger(self) -> KnownFigures:
        return KnownFigures(piece.text for piece in self.pieces if _counts(piece))

    def _copied(self, text: str, windows: Iterable[Window]) -> Iterator[Hint]:
        """For each word of `text`, a hint with the length of the longest copied run that includes it."""
        known = [self._runs_in(window) for window in windows]
        matches = list(WORD.finditer(text))
        keys = [key_of(match[0].replace("’", "'")) for match in matches]
        longest = [0] * len(keys)
        for start in range(len(keys)):
            for end in range(start + 1, min(start + LONGEST_RUN, len(keys)) + 1):
                if not any(tuple(keys[start:end]) in runs for runs in known):
                    break
                longest[start:end] = [max(run, end - start) for run in longest[start:end]]
        return (Hint(*match.span(), RUNS[run]) for match, run in zip(matches, longest, strict=True))


def _runs_in(window: Window) -> set[tuple[str, ...]]:
    """Every run of up to `LONGEST_RUN` words in a window."""
    keys = keys_of(_text_of(window))
    return {tuple(keys[i : i + n]) for n in range(1, LONGEST_RUN + 1) for i in range(len(keys))}


def _lines_in(window: Window) -> list[tuple[Piece, frozenset[str]]]:
    """The sentences and rows of a window's evidence, each with its words."""
    lines = (
        Piece(piece.role, piece.text[start:end], piece.source, piece.origin)
        for piece in window
        if piece.origin
        for start, end in sentences(piece.text)
    )
    return [(line, frozenset(keys_of(line.text))) for line in lines]


def _is_english(windows: Sequence[Window], question: str, text: str) -> bool:
    """Whether the English checker can read an answer and its evidence."""
    return not (_has_foreign(text, windows) or is_foreign(question[-80:]))


def _is_translated(text: str, windows: Sequence[Window]) -> bool:
    """Whether an answer's language differs from that of all its evidence."""
    if not _has_foreign(text, windows):
        return False
    return language_of(text) not in (None, *(language_of(_longest(window)) for window in windows))


def _has_foreign(text: str, windows: Sequence[Window]) -> bool:
    return is_foreign(text) or any(is_foreign(_longest(window), 0.75) for window in windows)


def _longest(window: Window) -> str:
    return max((piece.text for piece in window), key=len, default="")


def _counts(piece: Piece) -> bool:
    """Whether a piece's words and figures can confirm an answer.

    An earlier answer's cannot: it may be wrong.
    """
    return piece.role != "assistant"


def _text_of(window: Window) -> str:
    return "\n".join(f"{piece.header}\n{piece.text}" for piece in window if _counts(piece))
