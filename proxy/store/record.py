"""What is stored about one response."""

import json
from typing import Self

import msgspec
from msgspec import Struct, structs

from ...engine.verdict import Verdict


class Record(Struct, omit_defaults=True):
    id: str
    owner: str
    """A digest of the client's API key."""
    model: str
    time: float
    verdict: Verdict
    inputs: list[list[float]] = []
    """The classifier's input rows, for refitting on feedback."""
    prompt: str | None = None
    answer: str | None = None
    hallucinated: bool | None = None
    """The client's feedback."""

    def without_text(self) -> Self:
        verdict = self.verdict
        bare = structs.replace(
            verdict,
            spans=[structs.replace(span, text=None) for span in verdict.spans],
            reprompt=verdict.reprompt and verdict.reprompt.without_text(),
            evidence=verdict.evidence and verdict.evidence.without_text(),
        )
        return structs.replace(self, verdict=bare, prompt=None, answer=None)


_encoder = msgspec.msgpack.Encoder()
decode = msgspec.msgpack.Decoder(Record).decode


def encode(record: Record) -> bytes:
    try:
        return _encoder.encode(record)
    except UnicodeEncodeError:
        # Half an emoji is valid JSON but not valid UTF-8. One "?" in its place keeps the offsets right.
        mended = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
        return _encoder.encode(json.loads(mended))


def key_of(owner: str, response_id: str) -> bytes:
    return f"{len(owner)}:{owner}:{response_id}".encode(errors="replace")
