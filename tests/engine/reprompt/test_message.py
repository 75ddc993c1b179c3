from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.reprompt.message import buried_question, protected_ranges, rewordable_question
from comeagain.engine.reprompt.pause_token import PAUSE
from comeagain.engine.reprompt.pauses import Pauser
from comeagain.engine.text import words
from comeagain.models.language import Language

DOCUMENT = "The mill closed. It was old. Few came. Why did nobody save it? Rain fell. It rotted. It fell."
PIECES = [
    "```",
    "`",
    '"',
    "'",
    "\n",
    "\r\n",
    "    ",
    "Who is it?",
    " of ",
    ": ",
    "é",
    "http://a.b",
    "{",
    "$",
    ". ",
]


@pytest.mark.parametrize(
    ("message", "question"),
    [
        ("Who wrote Emma?", "Who wrote Emma?"),
        ("  who wrote emma\r\n", "who wrote emma"),
        ("Was ist die Hauptstadt von Frankreich?", "Was ist die Hauptstadt von Frankreich?"),
        ("法国的首都是哪里？", "法国的首都是哪里？"),
        ("Name the author of Emma.", "Name the author of Emma."),
        ("who founded SpaceX", "who founded SpaceX"),
        ("Who wrote Emma? Answer in JSON.", "Who wrote Emma?"),
        ("Question: Who wrote Emma?\nAnswer:", "Who wrote Emma?"),
        ("Who sang 'Help! I Need Somebody'?", "Who sang 'Help! I Need Somebody'?"),
        (f"{DOCUMENT}\n\nWhen did the mill close?", "When did the mill close?"),
        (f"When did the mill close?\n\n{DOCUMENT}", "When did the mill close?"),
        ("Read this:\n\nIt shut. Who cares now?\n\nWhen did it shut?", "When did it shut?"),
        ("Why does this fail?\n```py\nx = 1  # what is this for?\n```", "Why does this fail?"),
    ],
)
def test_the_question_is_found(message, question):
    assert rewordable_question(message).text == question


@pytest.mark.parametrize(
    "message",
    [
        "",
        "Hello!",
        "And why?",
        "Write a poem about the sea.",
        DOCUMENT,
        "Summarise this:\nIt shut. Who cares about it now?",
        "Summarise this letter.\n\nDear Ann. The mill has shut. Who cares about it now?",
        "Translate into French. Where is the station?",
        "Is this polite: where is my money?",
        'She wrote "Where is the station?"',
        "id,text\n1,How do I log in?",
        "faq:\n  ask: How do I log in?",
        "> Where is the station?",
        "```\nWhat is this for?",
        "Traduis cette phrase en anglais. Où est la gare ?",
        "Who " + "really " * 80 + "knows?",
    ],
)
def test_other_text_is_not_a_question_to_reword(message):
    assert rewordable_question(message) is None


@pytest.mark.parametrize(
    "kept",
    [
        "\n```py\nfor row in rows:\n    pass\n```\n",
        "\nfor row in rows:\n    print(a or b)\n",
        "\nSELECT a FROM t WHERE b IN (1) AND c = 2\n",
        '\n{"a": "in or out", "b": 1}\n',
        "\n| made in | sold to |\n",
        "\nselect name\n  from users\nwhere id in (select id from bans) or age between 1 and 9\n",
        "select name from users where city in ('Oslo') and age > 9;",
        "UPDATE users SET plan = 'pro' WHERE paid AND NOT banned;",
        "\nname: build and test\ndescription: Runs on every push.\njobs:\n  - run: make lint and test\n",
        "\nTitle: Notes on the mill\nSummary: A history of the mill.\n",
        "\n# Sent to all customers.\nsubject: Thanks for your order!\n",
        "\nid,item,note\n1,Bolt,Made of steel.\n2,Nut,Sold in bags or boxes?\n",
        "\nitem, note\nBolt, Made of steel.\n",
        "\r\nitem;note\r\nBolt;made of steel\r\n",
        "\nitem\tnote\nBolt\tmade of steel\n",
        "`a and b`",
        '"to be or not to be"',
        "“war and peace”",
        "'the wind in the willows'",
        "Bank of England",
        "60 miles per hour",
        "3 out of 4",
        "reply in one line with no markup",
        "\nDer Hund ist in dem Haus und nicht in der Stadt.\n",
    ],
)
def test_pauses_go_around_what_is_protected(kept):
    message = (
        f"Think about this:{kept} \nOr look at the rest."
        if "\n" in kept
        else f"Think about this {kept}, then look at the rest."
    )
    paused = Pauser(Language({}), cap=200)(message, protected_ranges(message))
    assert kept in paused.text
    assert f"about {PAUSE}" in paused.text


def test_a_labelled_passage_and_a_question_after_data_are_still_paused():
    message = "Context: It was built in spring.\nid,item\n1,made of steel\nWho paid for it?"
    paused = Pauser(Language({}))(message, protected_ranges(message)).text
    assert all(part in paused for part in (f"in {PAUSE}", "made of steel", f"for {PAUSE}"))


def test_text_to_translate_gets_no_pauses():
    message = "Please translate this for me: the cat sat on the mat"
    assert protected_ranges(message) == [(0, len(message))]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=14).map("".join))
def test_any_message_is_split_without_loss(message):
    bounds = [bound for span in protected_ranges(message) for bound in span]
    assert bounds == sorted(bounds)
    assert all(0 <= bound <= len(message) for bound in bounds)
    if question := rewordable_question(message):
        assert question.reworded(question.text) == message


@given(
    st.lists(st.sampled_from([*PIECES, "so who wrote emma and when was it then", " lol " * 9]), max_size=14)
)
def test_digging_out_a_question_loses_and_invents_no_word(pieces):
    message = "".join(pieces)
    if found := buried_question(message, drop_chat=False):
        sent = Counter(words(found.reworded(found.text)))
        assert sent - Counter(["background"] * found.before.startswith("Background:")) == Counter(
            words(message)
        )
        assert found.text.rstrip("?") in message


def test_requests_keep_their_order_around_a_buried_question():
    chat = "answer in one line. so i was out last night and we got into a big argument lol. "
    chat += "who wrote the novel dracula? and do you like it? nobody knew and we all went home really mad."
    found = buried_question(chat, drop_chat=False)
    assert found.reworded(found.text).split("\n\n") == [
        'Background: "so i was out last night and we got into a big argument lol. '
        'nobody knew and we all went home really mad."',
        "answer in one line.",
        "who wrote the novel dracula?",
        "and do you like it?",
    ]


@pytest.mark.parametrize(
    "task", ["Summarise this:", "please translate this.", "ok can u summarize what he said."]
)
def test_the_question_of_a_chatty_document_is_not_dug_out(task):
    chat = "so i was out last night and we got into a big argument lol. who wrote the novel dracula? "
    chat += "nobody knew and we all went home really mad at each other"
    assert buried_question(chat, drop_chat=True).text == "who wrote the novel dracula?"
    assert buried_question(f"{task} {chat}", drop_chat=True) is None
