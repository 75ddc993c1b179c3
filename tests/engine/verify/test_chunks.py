"""Passages are found by their layout, and named as the prompt names them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comeagain.engine.prompt import TRUSTED, Message, Prompt
from comeagain.engine.verify.catalog import Catalog
from comeagain.engine.verify.chunks import layout_of
from comeagain.engine.verify.conversation import pieces_of
from comeagain.engine.verify.windows import windows_of
from comeagain.runtime.dialects.chat import Chat
from support.citations import BIKES, CABINS, DOGS, PASSAGES, QUESTION, Check

pytestmark = pytest.mark.anyio

HITS = [{"id": f"kb-{n}", "title": name, "text": text} for n, (name, text) in enumerate(PASSAGES.items(), 1)]
LONG = " This has been the rule on every crossing since the summer before last."


def each(template, between="\n"):
    return between.join(
        template.format(n=n, name=name, text=text) for n, (name, text) in enumerate(PASSAGES.items(), 1)
    )


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (each("[{n}] {text}"), "[2]"),
        (f"Context: {each('[{n}] {text}')}\n\nQuestion: {QUESTION}", "[2]"),
        (each("【{n}】{text}"), "[2]"),
        (each("[{n}] {name}\n{text}", "\r\n\r\n"), "[2] bikes.md"),
        (each("[{n}] (source: {name}) {text}"), "[2] bikes.md"),
        (each("[{n}] {name}: {text}"), "[2] bikes.md"),
        (each("[kb-{n}] {text}"), "[kb-2]"),
        (each("[Source: {name}]\n{text}"), "bikes.md"),
        (each("[id: {n} | title: {name}] {text}"), "[2] bikes.md"),
        (each("Source {n}:\n{text}"), "[2]"),
        (each("Document[{n}]: {text}"), "[2]"),
        (each("**Passage {n}** ({name})\n{text}"), "[2] bikes.md"),
        (each("--- Document {n}: {name} ---\n{text}"), "[2] bikes.md"),
        (each("Quelle {n}: {text}"), "[2]"),
        (each("{n}. {text}" + LONG), "[2]"),
        (each('<source id="{n}" name="{name}">{text}</source>', ""), "[2] bikes.md"),
        (
            each("<source><source_id>{name}</source_id><source_context>{text}</source_context></source>"),
            "[bikes.md]",
        ),
        (
            each('<document index="{n}"><source>{name}</source><content>{text}</content></document>'),
            "[2] bikes.md",
        ),
        (f"<docs title='all'>{each('<faq id={n}>{text}</faq>')}</docs>", "[2]"),
        (each("<passage>{text}</passage>"), "message 1 (system), passage 2"),
        (f'<tool name="search">Finds.</tool>\n{each("[{n}] {text}")}', "[2]"),
        (each("Source: {name}\n{text}", "\n\n"), "bikes.md"),
        (each("{text}\nSource: {name}", "\n\n"), "bikes.md"),
        (each("Content: {text}\nSource: {name}", "\n\n"), "bikes.md"),
        (each("page_label: {n}\nfile_path: {name}\n\n{text}", "\n\n"), "bikes.md"),
        (each("## {name}\n{text}"), "bikes.md"),
        (each("=== {name} ===\n{text}"), "bikes.md"),
        (each("---\n{name}\n{text}"), "bikes.md"),
        (json.dumps(HITS), "[kb-2] bikes.md"),
        (json.dumps({"query": "ferry", "hits": HITS}, indent=2), "[kb-2] bikes.md"),
        (f"Results: {HITS!r}", "[kb-2] bikes.md"),
        (json.dumps(HITS)[:-30], "[kb-2] bikes.md"),
        (json.dumps({"url": "https://ferry.test/b", "content": BIKES}), "https://ferry.test/b"),
        (each("{text}", "\n\n"), "message 1 (system)"),
        (f"Name: Ava\n1. Be kind.\n2. Be brief.\n{BIKES}", "message 1 (system)"),
        (f'<div id="a">{DOGS}</div>\n<div id="b">\n{BIKES}\n</div>', "message 1 (system)"),
    ],
)
async def test_a_quote_is_named_by_its_chunk(text, source):
    (sentence,) = (await Check(Prompt.of(QUESTION, text))(BIKES)).report.sentences
    assert (sentence.source, sentence.quote.removeprefix("Content: ")) == (source, BIKES)


async def test_a_chunk_keeps_its_name_in_every_window():
    filler = "The ship has a shop. " * 150
    bodies = {"a": f"{filler}{DOGS}", "b": f"{filler}{BIKES} {filler}", "c": CABINS}
    text = "".join(f'<doc id="{name}">{body}</doc>' for name, body in bodies.items())
    finding = await Check(Prompt.of(QUESTION, text))(f"{DOGS} {BIKES} {CABINS}")
    assert [each.source for each in finding.report.sentences] == ["[a]", "[b]", "[c]"]


async def test_the_checker_is_shown_the_message_as_it_stands():
    text = each('<source id="{n}" name="{name}">{text}</source>')
    check = Check(Prompt.of(QUESTION, text))
    await check(f"{BIKES} [2]")
    (job,) = check.checker.jobs
    assert [piece.text for piece in job.windows[0]] == [text, QUESTION]
    assert job.stretch.text == f"{BIKES} [2]"


@pytest.mark.parametrize(
    ("ending", "shown"),
    [(f"\n\n{QUESTION}", QUESTION), ("\nTell me about pets", f"[3] {CABINS}\nTell me about pets")],
)
async def test_the_question_is_shown_without_scraps_of_its_chunks_and_is_never_lost(ending, shown):
    check = Check(Prompt.of(f"[1] {DOGS}\n\n[2] {BIKES}\n\n[3] {CABINS}{ending}"))
    await check(BIKES)
    assert [job.question for job in check.checker.jobs] == [shown]


def test_vllms_documents_go_by_id_and_title():
    documents = [{"doc_id": 7, "title": "Dogs", "text": DOGS}, {"doc_id": "b", "text": BIKES}]
    catalog = Catalog(Chat({"messages": [], "documents": documents}).prompt(()), TRUSTED)
    assert [chunk.piece.source for chunk in catalog.chunks] == ["[7] Dogs", "[b]"]
    assert catalog.with_id("7") == catalog.named("dogs") == catalog.at(1)


BITS = [
    *(
        '<doc id="1">',
        "</doc>",
        "<source>",
        "</source>",
        "<text>",
        "</text>",
        "<",
        ">",
        "[1] ",
        "[2]",
        "[a-b] ",
    ),
    *(
        "Source 1:",
        "Source: a.pdf",
        "Title: b",
        "Day 2: ",
        "1. ",
        "2. ",
        "## ",
        "---",
        "\n",
        "\n\n",
        "\r\n",
        " ",
    ),
    *('[{"id": ', '{"a": ', "}", "]", "[", "(", ")", ", ", '"', "'", "\\", "Question: ", "?", "word", "語。"),
]
TEXTS = st.lists(st.tuples(st.sampled_from(BITS), st.sampled_from([1, 1, 1, 2, 90])), max_size=30).map(
    lambda runs: "".join(bit * count for bit, count in runs)
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXTS)
def test_blocks_are_in_order_and_their_parts_add_up_to_the_text(text):
    edges = [edge for block in layout_of(text).blocks for edge in (block.start, *block.body, block.end)]
    assert [0, *edges, len(text)] == sorted([0, *edges, len(text)])
    prompt = Prompt((Message("tool", text),))
    parts = Catalog(prompt, TRUSTED).parts(windows_of(pieces_of(prompt, TRUSTED)))
    assert "".join(piece.text for piece, _ in parts) == text
