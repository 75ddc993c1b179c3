"""Notices text that is not in English, for which the word lists were not made."""

import re

from .english import STOP_WORDS, word_set

_FOREIGN = word_set(
    """el la los las es una del que qué cuál quién cómo dónde por para con fue hola gracias en y de le les est
    une des du et qui quel quelle où je vous pas bonjour merci der die das ist und ein eine von nicht wer wie
    ich welche hallo danke il di che è chi qual della sono ciao grazie um uma não quem da é foi olá obrigado
    het een van wat niet och är vad vem det på av er hva hvad jest się nie jaka kto w z na co jaké je bir
    nedir kim yang dan adalah apa siapa là của và este și mikä ja"""
)
_NOT_LATIN = re.compile(r"[^\W\d_a-zA-Z\u00aa-\u024f\u1e00-\u1eff]")


def is_foreign(words: list[str], wary: bool = False) -> bool:
    """The words are in lower case. Where the signs are mixed the text counts as English, unless `wary`."""
    text = "".join(words)
    if not text.isascii() and 2 * len(_NOT_LATIN.findall(text)) > len(text):
        return True
    if _FOREIGN.isdisjoint(words):
        return False
    lead = len(_FOREIGN.intersection(words)) - len(STOP_WORDS.intersection(words))
    return lead >= 0 if wary else lead > (len(words) > 2)
