"""The parts of an answer that speak about the answering: refusals and pleasantries."""

import re
from typing import NamedTuple

from ..english import word_set
from .phrases import any_of, phrase

CUES = word_set(
    """i ai let me my you your no not don doesn isn wasn can couldn cannot sorry unable unknown unclear
    insufficient unanswerable please hope here great good hello hi hey thanks thank happy glad"""
)
"""Every aside has one of these words, so other sentences need no search."""

ABOUT_ANSWERING = word_set(
    """ability able access accurate advisable ai anthropic anything ask asking assist assistance assistant
    available best bing cannot chatbot chatgpt check checking claude consult contain current currently data
    databases designed details determine determined developed doesn don else exact face feel find gemini
    general give glad good google gpt great guide happy hello help helpful hey hi hmm hmmm honest hope
    hugging idea information insufficient internet know knowledge language latest let limited looking maps
    mean mention model need no not official online openai please possible real recommend reliable research
    resources search seems smollm something sorry source sources specific specify state tell thank thanks
    time topic trained training try unanswerable unclear unknown want website wikipedia without"""
)
"""Beside an aside or after a refusal, these claim nothing."""

_ASIDE = re.compile(
    rf"(?<!\w)(?:(?P<refusal>{any_of('refusal')}|{any_of('excuse')})|(?P<cutoff>{any_of('cutoff')})"
    rf"|{any_of('pleasantry')})(?!\w).*?(?={any_of('resumption')}|$)",
    re.IGNORECASE,
)
_REFUSAL = phrase("refusal", re.IGNORECASE)
_SPEAKER = phrase("speaker", re.IGNORECASE)
_GUESS = phrase("guess", re.IGNORECASE)
_PERSONAL = re.compile(r"\b(?:I|[Mm]y|[Yy]our?)\b")
_LONGEST = 400
_OPENING = 80


class Aside(NamedTuple):
    start: int
    end: int
    refuses: bool
    hides_names: bool
    """Not even its names and numbers are claims, as with the date of the model's own training."""


def find_asides(text: str, start: int, end: int) -> list[Aside]:
    """Each runs to the end of the sentence, or to a word such as "but" where an answer may resume."""
    return [
        Aside(start + match.start(), start + match.end(), match.lastgroup is not None, bool(match["cutoff"]))
        for match in _ASIDE.finditer(text[start : min(end, start + _LONGEST)])
    ]


def opens_with_refusal(text: str) -> bool:
    return _REFUSAL.search(text, 0, _OPENING) is not None


def is_about_speaker(sentence: str) -> bool:
    """As in "Let's take a look!". The caller keeps such a sentence if it has a name or a number."""
    return bool(_SPEAKER.search(sentence)) and not _GUESS.search(sentence)


def is_chatter(text: str, start: int, end: int) -> bool:
    """Whether a sentence after a refusal is about the speaker or the user, and ventures no guess."""
    return bool(_PERSONAL.search(text, start, end)) and not _GUESS.search(text, start, end)
