"""The `doubt` detector's inputs, in files of format 2: one row of 26 values for an answer."""

import math
from collections.abc import Sequence

from ...answer import Answer
from ..key_words import MOST_SURPRISAL, KeyWordReading, KeyWords, Kind, log_doubt
from .passage import SourceText

_DOUBTS = (
    *("mtp", "avgtp", "mdvtp", "mmdvp"),
    "mmdvp after the first token",
    "least key word",
    "surprise of the least key word",
    "first key word",
    "first key phrase",
    "finishing a key word",
    "lead of a rival over a key word",
    "conclusion as written",
    "mean name in prose",
    "root mean square name in prose",
)
_SHAPE = (
    "key word length",
    "key words",
    "steps taken",
    "new in the conclusion",
    "echo",
    "from a passage",
    "beside the question there",
)
_GROUP = ("choice", "phrase", "steps", "prose", "sampled")


class DoubtReading(KeyWordReading):
    NAMES = (*_DOUBTS, *_SHAPE, *_GROUP)
    SIGNS = dict.fromkeys(_DOUBTS, 1)
    UNWEIGHED = 0

    @staticmethod
    def group(row: Sequence[float]) -> str:
        *marks, sampled = row[-len(_GROUP) :]
        kind = next((name for name, mark in zip(_GROUP, marks, strict=False) if mark), "sentence")
        return f"{kind}, {'sampled' if sampled else 'greedy'}"

    def _row(self, answer: Answer, end: int | None) -> list[float]:
        kind = self._kind(answer, is_finished=end is None)
        key = self._key_words(kind)
        values = {kind: 1.0, "sampled": float(self._sampled)}
        values["avgtp"] = log_doubt(self._reader.features(answer, end).avgtp - 1)
        if kind == "prose":
            values["mean name in prose"] = log_doubt(key.mean)
            values["root mean square name in prose"] = min(key.root_mean_square, MOST_SURPRISAL)
        else:
            values |= self._of_short_answer(answer, end, kind, key) | _of_words(key)
        return [values.get(name, 0.0) for name in self.NAMES]

    def _of_short_answer(
        self, answer: Answer, end: int | None, kind: Kind, key: KeyWords
    ) -> dict[str, float]:
        reader, lead = self._reader, self._statements[-1 if kind == "steps" else 0]
        four = reader.features(answer, end)
        later = reader.probabilities.best[1 : answer.token_range(0, end)[1] if end else None]
        closeness = SourceText(reader.request).closeness([word.text for word in lead.words], leads=True)
        values = {
            "mtp": log_doubt(math.log(four.mtp) if four.mtp else -math.inf),
            "mdvtp": four.mdvtp,
            "mmdvp": log_doubt(math.log(four.mmdvp) if four.mmdvp else -math.inf),
            "mmdvp after the first token": 1 - min(later, default=four.mmdvp),
            "echo": float(lead.echo),
            "from a passage": float(closeness is not None),
            "beside the question there": 0.0 if lead.echo else closeness or 0.0,
        }
        if kind == "steps":
            values |= {
                "conclusion as written": log_doubt(self._logprob_of(answer, lead)),
                "new in the conclusion": float(bool(lead.words)),
                "steps taken": math.log(self._read),
                "key words": math.log1p(len(key.words)),
            }
        return values


def _of_words(key: KeyWords) -> dict[str, float]:
    if not key.words:
        return {}
    lead, phrase, phrase_end = 0.0, 0.0, key.words[0].start
    for word in key.words:
        if 0 <= word.start - phrase_end <= len(". "):
            phrase, phrase_end = phrase + word.logprob, word.end
        if word.logprob < -0.69 and word.opening.alternatives:
            best = min(0.0, max(alternative.logprob for alternative in word.opening.alternatives))
            lead = max(lead, math.exp(best) - math.exp(min(0.0, word.opening.logprob)))
    # Among several ordinary words, the least likely may be a choice of wording.
    is_reply = key.words[0].specific or len(key.words) <= 2
    return {
        "least key word": -math.expm1(key.least),
        "surprise of the least key word": min(-key.least, MOST_SURPRISAL) * (1 if is_reply else 0.5),
        "first key word": log_doubt(key.words[0].logprob),
        "first key phrase": -math.expm1(phrase),
        "finishing a key word": log_doubt(min(word.finishing for word in key.words)),
        "lead of a rival over a key word": lead,
        "key word length": key.mean_length,
    }
