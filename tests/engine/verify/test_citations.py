"""Citations must exist, and name the chunk that supports their words. A scripted checker says which does."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from comeagain.engine.decision import UNDER_THRESHOLD, decide
from comeagain.engine.detect import load_detector
from comeagain.engine.findings import Detection, Findings
from comeagain.engine.markup import without_markdown
from comeagain.engine.policy import Policy
from comeagain.engine.prompt import TRUSTED, Message, Prompt, ToolCall
from comeagain.engine.text import sentence_ends
from comeagain.engine.verdict import Verdict
from comeagain.engine.verify.audit import MOST_READS, cited_in
from comeagain.engine.verify.catalog import Catalog
from comeagain.engine.verify.claims import places_in
from comeagain.engine.verify.marks import marks_in
from comeagain.engine.verify.reading import Threshold
from support.citations import BIKES, CABINS, DOGS, NUMBERED, PASSAGES, QUESTION, Check, spans_of

pytestmark = pytest.mark.anyio

PROMPT = Prompt.of(QUESTION, NUMBERED)
BIKE = BIKES.rstrip(".")
HITS = [
    {"id": f"kb-{name[0]}1", "title": name[:-3].title(), "url": f"https://ferry.test/{name}", "text": text}
    | {"file": f"docs/{name}"}
    for name, text in PASSAGES.items()
]
SEARCHED = Prompt(
    (
        Message("user", QUESTION),
        Message("assistant", "", (ToolCall("search", "{}", "1"),)),
        Message("tool", json.dumps(HITS), call_id="1"),
    )
)
NUMBERS = [
    *("{} [{}].", "{}[{}].", "{}.[{}]", "{}. [{}] Thanks.", "{}.[{}] Thanks.", "{} [^{}].", "{}【{}】。"),
    *(
        "{} [[{}]].",
        "{} \\[{}\\].",
        "{} 【{}†L1-L2】.",
        "{} [Source {}].",
        "{} (Document {}).",
        "{} [doc{}].",
    ),
    *("{} [citation:{}].", "{} (see [{}]).", "{} (Source: {}).", "{}.<sup>{}</sup>", "{} [[{}]](#notes)."),
    *("{} <cite>{}</cite>.", '{} <cite id="{}"/>.', '<cite id="{1}">{0}.</cite>', "**{}** [{}]"),
    *("According to Source {1}, {0}.", "Passage {1} says that {0}.", "[{1}] {0}.", "| {} | [{}] |"),
    *("{}.\n\nSources: [{}]", "{}.\n[{}]", '{{"answer": "{} [{}].", "sources": [3, 1]}}'),
]


@pytest.mark.parametrize("spelling", NUMBERS)
async def test_a_number_must_exist_and_be_the_right_one(spelling):
    right, other, missing = [await Check(PROMPT)(spelling.format(BIKE, number)) for number in (2, 1, 7)]
    assert (right.spans, right.report.label) == ([], "support")
    for finding, number in ((other, "1"), (missing, "7")):
        ((kind, text, source),) = spans_of(finding)
        assert (kind, number in text, source, finding.score > 0.5) == ("citation", True, "[2]", True)


@pytest.mark.parametrize(
    ("spelling", "right", "other", "missing"),
    [
        ("{} [{}].", "kb-b1", "kb-d1", "kb-z9"),
        ("{} [{}].", "2", "1", "4"),
        ("{} (Source: {}).", "bikes.md", "docs/dogs.md", "fares.pdf"),
        ("{} (Source: `{}`, p. 1).", "bikes.md", "dogs.md", "fares.pdf"),
        ("{}. Source: {}", "Bikes", "Dogs", "fares.pdf"),
        ("{}.\n\n**Sources:**\n- {}", "bikes.md", "dogs.md", "fares.pdf"),
        ("{} ([Bikes](https://ferry.test/{})).", "bikes.md#prices", "dogs.md", "fares.md"),
        ("{}[^1].\n\n[^1]: {}", "bikes.md", "dogs.md", "fares.pdf"),
    ],
)
async def test_a_hit_is_cited_by_its_id_place_title_file_or_address(spelling, right, other, missing):
    assert not (await Check(SEARCHED)(spelling.format(BIKE, right))).spans
    ((kind, _, source),) = spans_of(await Check(SEARCHED)(spelling.format(BIKE, other)))
    assert (kind, source) == ("citation", "[kb-b1] Bikes")
    spans = (await Check(SEARCHED)(spelling.format(BIKE, missing))).spans
    assert [span.kind for span in spans if missing in span.text] == ["citation"]


@pytest.mark.parametrize(
    ("marks", "wrong"),
    [
        *((marks, []) for marks in ("[1, 2]", "[1][2]", "[1], [2]", "[1-3]", "(Sources 1 and 2)", "[1,2,3]")),
        ("[1][3]", ["[3]"]),
        ("[3, 1]", ["3"]),
        ("[1, 2, 9]", ["9"]),
        ("[2-5]", ["[2-5]"]),
        ("[1]", ["[1]"]),
    ],
)
async def test_marks_that_stand_together_back_their_words_together(marks, wrong):
    finding = await Check(PROMPT)(f"Dogs travel free and bicycles cost nine euros {marks}.")
    assert [span.text for span in finding.spans] == wrong


async def test_each_mark_in_a_sentence_backs_the_words_before_it():
    sentence = "Dogs travel free [{}], and cabins sleep four [{}]."
    assert not (await Check(PROMPT)(sentence.format(1, 3))).spans
    swapped = await Check(PROMPT)(sentence.format(3, 1))
    assert spans_of(swapped) == [("citation", "[3]", "[1]"), ("citation", "[1]", "[3]")]
    assert not (await Check(PROMPT)("Dogs travel free [1], and cabins sleep four.")).spans


@pytest.mark.parametrize(
    "text",
    [
        *("Use rows[7] here.", "Read x[7].", "It is in my_list[7].", "Try table.rows[7].", "Get m[0][7]."),
        *("`a [7]`", "```\nb = [7]\n```", "~~~\n[7]", "$x \\in [1, 7]$", "\\([7]\\)", "$$ [7] $$", "v = [7]"),
        *(
            "It lies in [1, 7].",
            "Sizes: [10, 20].",
            "From [0, 1].",
            "Say [1.5].",
            "Take [1:7].",
            "It is [-7].",
        ),
        *("He left [2019].", "Pick one (7).", "- [x] Done", "Dear [your name],", "![Plan 7](plan.png)"),
        *("It is 7 m<sup>2</sup>.", "The source 12 volts.", "See (Article 7).", "Edit [notes.txt]."),
    ],
)
def test_code_indices_and_maths_are_no_citations(text):
    assert marks_in(text, 0, len(text), Catalog(PROMPT, TRUSTED)) == []


async def test_only_a_citation_in_doubt_costs_a_read_and_that_shows_its_chunk_alone():
    check = Check(Prompt.of(f"{NUMBERED}\n\nQuestion: {QUESTION}"))
    for answer in (f"{DOGS} {BIKES}", f"{DOGS} [1] {BIKES} [2]"):
        assert (await check(answer)).report.label == "support"
    assert len(check.checker.jobs) == 2
    await check(f"{DOGS} [1] {CABINS} [2]")
    (job,) = check.checker.jobs[3:]
    shown = " ".join([job.question, *(piece.text for window in job.windows for piece in window)])
    assert [text in shown for text in (DOGS, BIKES, CABINS, QUESTION)] == [False, True, False, True]
    assert job.stretch.text.strip() == f"{CABINS} [2]"


async def test_the_checker_must_be_sure_of_a_citation_only_where_another_chunk_fits_better():
    check = Check(Prompt.of(QUESTION, f"{NUMBERED}\n[4] Euros are taken each way."))
    check.checker.threshold = Threshold(5)
    assert spans_of(await check(f"{BIKE} [4].")) == [("citation", "[4]", "[2]")]
    assert not (await check("Dogs travel free and bicycles cost nine [1].")).spans
    assert len(check.checker.jobs) == 4


async def test_the_extra_reads_are_bounded():
    check = Check(PROMPT)
    finding = await check(f"{BIKE} [1]. " * 20)
    assert len(finding.spans) == len(check.checker.jobs) - 1 == MOST_READS


async def test_a_claim_that_no_chunk_supports_is_not_blamed_on_its_citation():
    finding = await Check(PROMPT)("Bicycles cost twelve euros each way [2].")
    assert spans_of(finding) == [("unsupported", "twelve", None)]


async def test_a_fact_in_two_chunks_is_quoted_from_the_one_that_is_cited():
    finding = await Check(Prompt.of(QUESTION, f"{NUMBERED}\n[4] {BIKES}"))(f"{BIKE} [4].")
    assert (finding.spans, finding.report.sentences[0].source) == ([], "[4]")


@pytest.mark.parametrize(
    "check",
    [
        Check(Prompt.of(QUESTION, f"{DOGS}\n\n{BIKES}")),
        Check(structs.replace(PROMPT, continues=True)),
        Check(Prompt.of(QUESTION, f"{NUMBERED} They have no windows.[7]")),
        Check(Prompt.of(f"[7] {CABINS}\n\n{QUESTION}", NUMBERED), trusted=frozenset({"system"})),
    ],
    ids=["no numbers", "unseen turns", "the chunk's own footnote", "not trusted"],
)
async def test_a_number_that_the_model_may_have_seen_is_not_called_invented(check):
    assert "citation" not in [span.kind for span in (await check(f"{BIKE} [7].")).spans]


@pytest.mark.parametrize(
    ("lead", "first"), [("`a = [0] * n`.", 1), ("Set a = [0].", 1), (f"{CABINS} [0]", 0)]
)
def test_sources_count_from_zero_only_if_the_answer_cites_zero(lead, first):
    catalog, text = (
        Catalog(Prompt.of(QUESTION, context=[CABINS, BIKES]), TRUSTED),
        f"{lead} {BIKE} [{first + 1}].",
    )
    assert marks_in(text, 0, len(text), catalog)[-1].references[0].chunks == catalog.at(2)


async def test_half_of_an_emoji_does_not_fail_the_check():
    assert (await Check(PROMPT)(f"{BIKE} \ud83d.")).report.sentences


async def test_a_context_is_counted_only_if_the_messages_number_nothing():
    context = [CABINS, BIKES, DOGS]
    assert spans_of(await Check(Prompt.of(QUESTION, context=context))(f"{DOGS} [1]")) == [
        ("citation", "[1]", "context 3")
    ]
    assert not (await Check(Prompt.of(QUESTION, NUMBERED, context))(f"{DOGS} [1]")).spans


@pytest.mark.parametrize(
    "answer",
    [
        f"{DOGS} [1] {BIKES} [3] {CABINS} [3]",
        f"{DOGS}[1] {BIKES}[3] {CABINS}[9] Thanks.",
        f"{DOGS}\n[1]\n{BIKES}\n[3]\nThanks.",
        f"{CABINS} [3] " * 15 + f"{BIKES} [3] Thanks.",
        f"{DOGS} {BIKES}\n\nSource: [3]\nThanks.",
    ],
)
async def test_a_stream_finds_what_the_whole_answer_shows_though_marks_follow_their_sentence(answer):
    whole, check = await Check(PROMPT)(answer), Check(PROMPT)
    first = whole.spans[0]
    for end in sentence_ends(answer):
        so_far = await check(answer, end)
        assert (not so_far.spans and not so_far.failed) == (end <= first.start)
    assert (await check(answer)).spans == whole.spans


async def test_a_stream_waits_for_footnotes_that_may_show_that_a_number_was_right():
    answer, check = f"{BIKE}[^1]. Thanks.\n\n[^1]: bikes.md", Check(SEARCHED)
    assert (await check(answer, answer.index(" Thanks"))).reason == "unfinished"
    assert (await check(answer)).report.label == "support"


@pytest.mark.parametrize("threshold", [None, 0.5, 0.999])
@pytest.mark.parametrize("stage", ["verification", "objection"])
async def test_a_refuted_claim_is_flagged_unless_the_verdict_says_why_not(threshold, stage):
    finding = await Check(Prompt.of(QUESTION, "Bicycles cost $9,000 each way."))("Bicycles cost $9 each way.")
    findings = Findings(Detection(score=0.01, threshold=0.5), **{stage: finding})
    verdict = decide(findings, Policy(load_detector("default"), threshold=threshold))
    assert verdict.evidence.label == "refute"
    assert (verdict.flagged, verdict.note) == (
        (False, UNDER_THRESHOLD) if threshold == 0.999 else (True, None)
    )


async def test_a_verdict_without_text_names_no_chunk():
    finding = await Check(SEARCHED)(f"{BIKE} [1].")
    (span,) = Verdict(threshold=0.5, detector="", spans=finding.spans).without_text().spans
    assert (span.kind, span.text, span.source) == ("citation", None, None)


@pytest.mark.parametrize(
    ("answer", "marked"),
    [
        ("Bicycles cost **twelve** pounds.", ["twelve", "pounds"]),
        ("| Bicycles | twelve | `pounds` |", ["twelve", "pounds"]),
        ("Bicycles cost _twelve_ [pounds](#fares) sterling.", ["twelve", "pounds", "sterling"]),
        ("Bicycles cost twelve_pounds or 12*50.", ["twelve_pounds or 12*50"]),
    ],
)
async def test_spans_hold_no_markdown(answer, marked):
    spans = (await Check(PROMPT)(answer)).spans
    assert [span.text for span in spans] == [answer[span.start : span.end] for span in spans] == marked


def test_a_whole_line_is_marked_without_its_bullet_or_heading():
    for line in ("- **Fee:** nine", "## Fee: *nine*", "> 1. Fee: ~~nine~~"):
        assert [line[a:b] for a, b in without_markdown(line, 0, len(line))] == ["Fee:", "nine"]


BITS = [
    *(
        "[1]",
        "[2, 9]",
        "[^1]",
        "[^1]: ",
        "[",
        "]",
        "(",
        ")",
        "【",
        "】",
        "Source 2",
        "Sources:",
        "bikes.md",
        "kb-b1",
    ),
    *(
        '<cite id="1">',
        "</cite>",
        "<cite>",
        "[Dogs]",
        "(https://ferry.test/dogs.md)",
        "p. 2",
        "`",
        "```",
        "$",
        "\\",
    ),
    *("- ", ". ", ".", ", ", " ", "\n", "**", "|", '{"a": "', '"', "Dogs travel", "nine", "語。"),
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(BITS), max_size=20).map("".join))
async def test_any_answer_gets_marks_in_order_and_spans_that_match_its_text(answer):
    blanks = cited_in(answer, places_in(answer, 0), (), Catalog(SEARCHED, TRUSTED)).blanks
    edges = [0, *(edge for blank in blanks for edge in blank), len(answer)]
    assert edges == sorted(edges)
    assert all(span.text == answer[span.start : span.end] for span in (await Check(SEARCHED)(answer)).spans)
