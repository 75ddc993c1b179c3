"""Chooses which of several new answers replaces a flagged one."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ..claims import standalone_question
from ..odds import as_score, logit
from ..prompt import Prompt
from ..stages import Attempt
from ..text import function_words, language_of, stem, words
from ..verdict import Verdict

TRUST = 0.5
"""How much of the best answer's lead over the others, in log-odds, is real rather than luck."""


def lowest_risk(
    prompt: Prompt, flagged: Attempt, retries: Sequence[Attempt | None]
) -> tuple[int | None, Attempt]:
    """The index of the winning retry, or None, and the attempt to deliver with its corrected score.

    The lowest of several noisy scores is too low. So it is shrunk towards their mean, and must still beat the
    first answer's score. An answer that was not fully checked never wins. Nor does an echo of the question,
    which scores well since copying is easy, unless the first answer was an echo too.
    """
    question = standalone_question(prompt)
    may_echo = _echoes(question, flagged.answer.text)
    usable = {
        index: (margin, retry)
        for index, retry in enumerate(retries)
        if retry and not retry.verdict.unchecked and retry.answer.truncated <= flagged.answer.truncated
        if may_echo or not _echoes(question, retry.answer.text)
        if (margin := _margin(retry.verdict)) is not None
    }
    first = _margin(flagged.verdict)
    if not usable or first is None:
        return None, flagged
    index = min(usable, key=lambda index: usable[index][0])
    least, best = usable[index]
    mean = fmean([first, *(margin for margin, _ in usable.values())])
    fair = max(least, mean + TRUST * (least - mean))
    if fair >= first or best.answer.text == flagged.answer.text:
        return None, flagged
    return index, replace(best, floor=as_score(logit(best.verdict.threshold) + fair))


def _margin(verdict: Verdict) -> float | None:
    """How far a score is above its own threshold, in log-odds. Thresholds differ by the kind of answer."""
    return None if verdict.score is None else logit(verdict.score) - logit(verdict.threshold)


def _echoes(question: str, answer: str) -> bool:
    """Whether an answer repeats most of the question and adds nothing.

    An answer that names one of the question's options is no echo, since it repeats less than half.
    """
    language = language_of(question)
    asked, said = (
        {stem(word, language) for word in set(words(text)) - function_words(language)}
        for text in (question, answer)
    )
    return said <= asked and len(said) > len(asked) / 2
