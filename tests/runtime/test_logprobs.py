import json

import msgspec
import pytest

from comeagain.engine.draft import Draft
from comeagain.runtime.dialects import codec
from comeagain.runtime.dialects.logprobs import decode_without_logprobs, read_entries

ENTRIES = [{"token": "Lima", "logprob": -0.5, "bytes": [76], "top_logprobs": [{"token": "I", "logprob": -2}]}]
PART = {"type": "output_text", "text": "Lima", "logprobs": ENTRIES}
CHOICE = {"message": {"content": "Lima"}, "logprobs": {"content": ENTRIES}}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("reply", "undecoded"),
    [
        ({"choices": [CHOICE, {"logprobs": None}, CHOICE]}, 2),
        ({"response": {"output": [{"content": None}, {"content": [PART, PART]}]}}, 2),
        ({"item": {"content": [PART]}}, 1),
        ({"part": PART}, 1),
        ({"choices": [{"message": {"content": "[1, 2]"}, "logprobs": [1, 2]}]}, 0),
        ({"choices": [{"message": {"content": json.dumps(CHOICE)}, "logprobs": CHOICE["logprobs"]}]}, 1),
        ({"copy": [CHOICE], "choices": [CHOICE]}, 0),
        ({"output": [{"content": "text"}, {"content": [PART]}]}, 0),
    ],
)
def test_logprobs_stay_undecoded_and_the_reply_is_otherwise_the_same(reply, undecoded, indent):
    decoded = decode_without_logprobs(json.dumps(reply, indent=indent).encode())
    values = [value for level in codec.levels(decoded) for value in level]
    assert sum(isinstance(value, msgspec.Raw) for value in values) == undecoded
    assert json.loads(codec.encode(decoded)) == reply


@pytest.mark.parametrize(
    "change", [{}, {"logprob": None}, {"token": 1}, {"token": "token_id:7"}, {"top_logprobs": None}]
)
def test_undecoded_entries_are_read_as_decoded_ones_are(change):
    entries = [ENTRIES[0] | change]
    decoded, undecoded = Draft(), Draft()
    read_entries(decoded, entries)
    read_entries(undecoded, msgspec.Raw(json.dumps(entries)))
    assert undecoded == decoded != Draft()
