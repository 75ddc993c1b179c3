"""Lines a backend's logprob entries up with the text that a client sees."""

from collections.abc import Sequence

from .answer import Answer, Token


def align(text: str, tokens: Sequence[Token], reasoning: str = "") -> Answer:
    answer = Answer(text)
    position = 0
    for token in tokens:
        if position < len(text) and text.startswith(token.text, position):
            answer.tokens.append(token)
            answer.starts.append(position)
            position += len(token.text)
            answer.ends.append(position)
        elif position == len(text) and answer.end is None:
            answer.end = token
    return answer
