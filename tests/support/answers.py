"""Answers with chosen probabilities, for tests of the detector."""

import math
import re

from comeagain.engine.align import align
from comeagain.engine.answer import Alternative, Token

SURE = 0.98
_PIECE = re.compile(r"(\s*(?:\w+|\S))(?:<([\d.]+)(?:/([\d.]+))?>)?|\s+")


def tokens(marked, sure=SURE):
    """A word a token. `Lyon<0.1>` has that probability, and `Lyon<0.1/0.8>` also a rival at 0.8."""
    found = []
    for piece in _PIECE.finditer(marked):
        text, own = piece[1] or piece[0], float(piece[2] or sure)
        rival = float(piece[3] or min(own, 1 - own) * 0.8) or 1e-9
        alternatives = [Alternative(text, math.log(own)), Alternative(" other", math.log(rival))]
        found.append(Token(text, math.log(own), alternatives))
    return found


def answer(marked, reasoning="", sure=SURE):
    thought, said = tokens(reasoning, sure), tokens(marked, sure)
    return align(text_of(said), thought + said, text_of(thought))


def text_of(entries):
    return "".join(token.text for token in entries)
