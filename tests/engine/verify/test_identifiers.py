import pytest

from comeagain.engine.answer import Answer
from comeagain.engine.prompt import Prompt
from comeagain.engine.stages import Turn
from comeagain.engine.verify.identifiers import References
from support.verifier import verifier

KNOWN = References(
    [
        "See https://help.kiln.test/returns, or write to care@kiln.test. Track at https://kiln.test/track/{id}.",
        '{"order": "KT-20418", "link": "https:\\/\\/kiln.test\\/a\\/b"} My account is 4417 9920.',
        '{"text": "Write to\\njoann@mybank.test", "commit": "f1234567890abcdef0123", "to": "%2F%2Fpay.test"}',
    ]
)


@pytest.mark.parametrize(
    ("text", "invented"),
    [
        ("Read [the policy](https://help.kiln.test/returns#top).", []),
        ("It is at https://kiln.test/track/KT-20418 and https://kiln.test/a/b/.", []),
        ("Write to Care@kiln.test about order KT-20418, from 2024 or the 1990s.", []),
        ("Read [the policy](https://help.kiln.test/refunds).", ["https://help.kiln.test/refunds"]),
        ("请看https://other.test/x。", ["https://other.test/x"]),
        ("Try curl https://api.example.com/v1 or http://localhost:80/x.", []),
        ("An address starts with https://...", []),
        ("Write to billing@kiln.test.", ["billing@kiln.test"]),
        ("Your orders are KT-20481 and #99120.", ["KT-20481", "#99120"]),
        ("Your order is KT-2041, and your card is x9920.", ["KT-2041"]),
        ("Write to joann@mybank.test about f123456, or see https://pay.test.", []),
        ("Write to ann@mybank.test or joann@mybank.te.", ["ann@mybank.test", "joann@mybank.te"]),
        ("See https://bank.test or https://mybank.te.", ["https://bank.test", "https://mybank.te"]),
        ("See https://help.kiln.test/return.", ["https://help.kiln.test/return"]),
    ],
)
def test_what_the_request_lacks_is_invented(text, invented):
    assert [text[start:end] for start, end, _ in KNOWN.invented(text)] == invented


@pytest.mark.parametrize(
    ("value", "lacks"),
    [
        ("44179920", False),
        ("44179921", True),
        ("4417992", True),
        ("KT-20419", True),
        ("50000", False),
        ("2031-05-06", False),
    ],
)
def test_an_argument_may_be_chosen_freely_unless_it_is_an_identifier(value, lacks):
    assert KNOWN.lacks_argument(value) is lacks


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("path", "truncated", "flagged"), [("ret", True, False), ("ret", False, True), ("ref", True, True)]
)
async def test_a_link_that_the_token_limit_cut_off_need_only_begin_right(path, truncated, flagged):
    turn = Turn(Prompt.of("Where?", "Returns are explained at https://kiln.test/returns in full."), None)
    finding = await verifier().verify(turn, Answer(f"See https://kiln.test/{path}", truncated=truncated))
    assert bool(finding.spans) == flagged
