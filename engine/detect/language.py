"""Notices text that is not in English, for which the word lists were not made."""

import re

from ..text import STOP_WORDS
from .words import word_set, words_of

_NOTE = (
    "The text does not seem to be in English. It was scored, but the detector was fitted on English, "
    "and it recognises refusals and requests without facts only in English."
)

_SAMPLE = 120
_FOREIGN = word_set(
    """el la los las es una del que qué cuál quién cómo dónde por para con fue hola gracias en y de le les est
    une des du et qui quel quelle où je vous pas bonjour merci der die das ist und ein eine von nicht wer wie
    ich welche hallo danke il di che è chi qual della sono ciao grazie um uma não quem da é foi olá obrigado
    het een van wat niet och är vad vem det på av er hva hvad jest się nie jaka kto w z na co jaké je bir
    nedir kim yang dan adalah apa siapa là của và este și mikä ja"""
)
_NOT_LATIN = re.compile(r"[^\W\d_a-zA-Z\u00aa-\u024f\u1e00-\u1eff]")


def language_note(question: list[str], answer: str) -> str | None:
    return _NOTE if is_foreign(question) or is_foreign(words_of(answer[:_SAMPLE])) else None


def is_foreign(words: list[str]) -> bool:
    text = "".join(words)
    if not text.isascii() and 2 * len(_NOT_LATIN.findall(text)) > len(text):
        return True
    if _FOREIGN.isdisjoint(words):
        return False
    return len(_FOREIGN.intersection(words)) > len(STOP_WORDS.intersection(words)) + (len(words) > 2)
