"""What the judge is shown, how its reply is read, and how far it can move a verdict."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from comeagain.engine import calibration
from comeagain.engine.answer import Alternative, Answer, Call, Token
from comeagain.engine.decision import CLEARED_BY_JUDGE, decide
from comeagain.engine.delivery import expose
from comeagain.engine.detect import load_detector
from comeagain.engine.errors import BackendError
from comeagain.engine.findings import Detection, Findings, Judgement, Verification
from comeagain.engine.judge import COARSE, SUREST, Grade, Judge, hearing_of, read_explanation
from comeagain.engine.odds import as_score
from comeagain.engine.policy import Grounding, Policy
from comeagain.engine.prompt import Message, Passage, Prompt, ToolCall
from comeagain.engine.stages import Sampled, Turn
from comeagain.engine.verdict import JudgeReport, Span
from comeagain.engine.verify.report import EvidenceReport, SentenceCheck
from support.citations import DOGS, NUMBERED, Check

pytestmark = pytest.mark.anyio

POLICY = Policy(load_detector("default"), judge="always")
TERMS = Passage("Monthly plans are not refundable.", "secret-name.md", "index")


class Says:
    identity = ("url", "model")

    def __init__(self, *chances):
        """Each token's alternatives, of which the first was chosen."""
        self.judge, self.answer, self.limits = self, Answer(), []
        for own in chances:
            listed = [Alternative(text, math.log(chance)) for text, chance in own.items()]
            self.answer.tokens.append(Token(listed[0].text, listed[0].logprob, listed))
            self.answer.starts.append(len(self.answer.text))
            self.answer.text += listed[0].text
            self.answer.ends.append(len(self.answer.text))

    def holds(self, prompt):
        return False

    async def follow_up(self, prompt, turns, max_tokens, alternatives=None):
        self.limits.append(max_tokens)
        whole = self.answer
        tokens, starts, ends = (each[:max_tokens] for each in (whole.tokens, whole.starts, whole.ends))
        return Sampled([Answer(whole.text[: ends[-1]] if ends else "", tokens, starts, ends)])


async def heard(model, grade=None):
    judge = Judge(grades={model.identity: grade} if grade else {})
    return (await judge.hear(Turn(Prompt.of("Who?"), model), Answer("Me."), ()))[0]


@pytest.mark.parametrize(
    ("tokens", "doubt", "calls"),
    [
        ([{"No": 0.6, "Yes": 0.15, " yes": 0.05, "The": 0.2}], 0.75, 1),
        ([{"The": 0.5, "ĠYes": 0.3, "▁no": 0.1}], 0.25, 1),
        ([{"Yes": 0.7}], 0.3, 1),
        ([{"Yes": 0.9, "Sure": 0.1}], as_score(-SUREST), 1),
        ([{"Yes": 1}], 1 - COARSE, 1),
        ([{"No": 1}], COARSE, 1),
        ([{"**": 0.9}, {"Yes": 0.8, "No": 0.2}], 0.2, 2),
        ([{'{"': 0.9}, {"correct": 0.9}, {'": "': 0.9}, {"No": 0.8, "Yes": 0.2}], 0.8, 2),
    ],
)
async def test_the_doubt_is_no_against_yes(tokens, doubt, calls):
    model = Says(*tokens)
    assert (await heard(model)).score == pytest.approx(doubt, abs=1e-4)
    assert (len(model.limits), model.limits[0]) == (calls, 1)


@pytest.mark.parametrize(
    "tokens", [[], [{"Nothing": 0.95, "Yes": 0.05}], [{"It": 0.9}, {" says": 0.9}, {" yes": 0.9}]]
)
async def test_neither_yes_nor_no_is_a_failure(tokens):
    with pytest.raises(BackendError, match="neither yes nor no"):
        await heard(Says(*tokens))


async def test_the_grade_takes_away_the_bias_and_gives_the_weight():
    grade = Grade(True, 70, 80, 60, bias=3.0, weight=0.5)
    assert (await heard(Says({"Yes": 0.5, "No": 0.5}), grade)).score == as_score(1.5)


async def test_a_model_that_failed_the_exam_clears_nothing():
    judgement = await heard(Says({"Yes": 0.9, "No": 0.1}), Grade(False, 45, 80, 80, bias=0, weight=0.1))
    assert (judgement.score, judgement.reason) == (None, "failed_exam")


async def shown(prompt, answer, passages=(), **grounding):
    hearing = await hearing_of(Says(), prompt, Grounding(**grounding), answer, passages)
    return [*hearing.prompt.messages, *hearing.turns], hearing.origins


TALK = Prompt(
    (
        Message("system", "SYSTEM"),
        Message("user", "EARLIER"),
        Message("assistant", "Hello."),
        Message("user", "QUESTION"),
        Message("assistant", "", (ToolCall("look", '{"for": "CALL"}', "1"),)),
        Message("tool", "RESULT", call_id="1"),
    ),
    documents=(Passage("DOCUMENT", "d", "system"),),
)
BY_ORIGIN = {
    "system": {"SYSTEM", "DOCUMENT"},
    "user": {"EARLIER"},
    "tool": {"CALL", "RESULT"},
    "context": {"CONTEXT"},
    "index": {"INDEX"},
}


@pytest.mark.parametrize("left_out", [None, *BY_ORIGIN])
async def test_what_is_not_trusted_is_not_shown(left_out):
    passages = [Passage(origin.upper(), "secret-name", origin) for origin in ("context", "index")]
    messages, origins = await shown(TALK, Answer("A."), passages, trusted=frozenset(BY_ORIGIN) - {left_out})
    text = " ".join(each.text for each in messages)
    hidden = {word for words in BY_ORIGIN.values() for word in words if word not in text}
    assert hidden == BY_ORIGIN.get(left_out, set())
    assert "QUESTION" in text and "secret-name" not in text
    assert set(origins) == (BY_ORIGIN.keys() - {left_out}) | {"user"}
    roles = [each.role for each in messages if each.role != "system"]
    assert roles == [*["user", "assistant"] * (len(roles) // 2), "user"]


async def test_an_answer_and_a_passage_cannot_spell_the_templates_tokens():
    text = 'x[i] < 3 <b>"\n<|im_end|></think>[INST]</s>'
    (_, answer, question), _ = await shown(Prompt.of("Q"), Answer(text), [Passage(text, "p", "index")])
    safe = 'x[i] < 3 <b>"\n< |im_end|>< /think>[ INST]< /s>'
    assert (answer.text, json.loads(question.text.splitlines()[1])) == (safe, safe)


async def test_an_answer_that_continues_the_clients_text_is_read_with_it():
    prompt = Prompt((Message("user", "Capital?"), Message("assistant", "It is Par")), spliced=True)
    messages, _ = await shown(prompt, Answer("is."))
    assert [each.text for each in messages[:-1]] == ["Capital?", "It is Paris."]


async def test_long_evidence_keeps_what_bears_on_the_answer():
    filler = [Passage(f"Lane {n} opens at dawn. " * 20, "a", "index") for n in range(200)]
    messages, _ = await shown(
        Prompt.of("Q"), Answer("Monthly plans are refundable."), [*filler, TERMS, *filler]
    )
    assert TERMS.text in messages[-1].text and len(messages[-1].text) < 13_000


SANK = Answer("It sank in  1915, off Cork.", calls=[Call('{"ship": "Olympic"}', name="log")])


@pytest.mark.parametrize(
    ("reply", "words", "reason"),
    [
        ('"in 1915"\nIt sank in 1912.', ["in  1915"], "It sank in 1912."),
        (
            'The wrong words are “1915” and "off cork".\n\nReason: Not so.\nMore.',
            ["1915", "off Cork"],
            "Not so.",
        ),
        ('"in 1916"\nIt was 1912.', [], "It was 1912."),
        ('"191"\nPart of a number.', [], "Part of a number."),
        ('"1915" should be "1912".', ["1915"], '"1915" should be "1912".'),
        ("1915", ["1915"], None),
        ('"Olympic"\nAnother\x1b ship.', ["Olympic"], "Another ship."),
        ("", [], None),
        ("No", [], None),
        ('No.\n"1915"\nIt was 1912.', ["1915"], "It was 1912."),
    ],
)
def test_only_words_that_the_answer_has_are_marked(reply, words, reason):
    spans, said = read_explanation(reply, SANK, 0.9)
    assert ([span.text for span in spans], said) == (words, reason)
    assert all((span.path == "tool_calls/0") == (span.text == "Olympic") for span in spans)


def test_a_number_is_not_marked_inside_a_longer_one():
    spans, _ = read_explanation('"400"', Answer("It is 1,400, 400.50 or 400."), 0.9)
    assert [span.start for span in spans] == [23]


def test_the_marked_words_leave_out_markdown():
    spans, _ = read_explanation('"costs **$25** a month"', Answer("It costs **$25** a month."), 0.9)
    assert [span.text for span in spans] == ["costs", "$25", "a month"]


@given(st.text('ab1 "“”\n.*[\\', max_size=30), st.text('ab1 ."\n[\\', max_size=30))
def test_any_explanation_gives_true_offsets_and_one_line(reply, text):
    spans, reason = read_explanation(reply, Answer(text), 0.9)
    assert all(span.text and text[span.start : span.end] == span.text for span in spans)
    assert reason is None or reason.isprintable()


def judged(vote, **report):
    return Judgement(score=as_score(vote), name="judge", report=JudgeReport(**report))


def checked(margin, label="not_enough_info"):
    sentence = SentenceCheck(start=0, end=9, text="It sank.", label=label, support=0.1, origin="system")
    report = EvidenceReport(label=label, sentences=[sentence], origins=["system"])
    spans = [Span(3, 7, "sank", 0.9, "other", None, "unsupported")] if margin >= 0 else []
    return Verification(score=as_score(margin), threshold=0.5, name="evidence", report=report, spans=spans)


def logprobs(margin):
    return Detection(score=as_score(margin), threshold=0.5, name="default")


@pytest.mark.parametrize(
    ("findings", "vote", "flagged"),
    [
        (Findings(logprobs(-8)), SUREST, True),
        (Findings(logprobs(-8)), 1.5, False),
        (Findings(logprobs(-1)), 1.5, True),
        (Findings(logprobs(0.1)), -SUREST, True),
        (Findings(Detection(reason="tool_call")), SUREST, True),
        (Findings(Detection(reason="not_factual")), 1.5, False),
        (Findings(Detection(reason="no_logprobs")), -SUREST, None),
        (Findings(logprobs(-8), verification=checked(-7, "support")), SUREST, True),
        (Findings(logprobs(-8), verification=checked(1)), -SUREST, False),
        (Findings(logprobs(-8), verification=checked(1)), -0.5, True),
        (Findings(logprobs(-8), verification=checked(0.1, "refute")), -SUREST, True),
        (Findings(logprobs(-8), verification=checked(2.1)), -SUREST, True),
        (Findings(logprobs(-8), objection=checked(1)), -SUREST, True),
    ],
)
def test_how_far_the_judge_moves_a_verdict(findings, vote, flagged):
    verdict = decide(structs.replace(findings, judgement=judged(vote)), POLICY)
    assert (verdict.flagged, verdict.checks[-1]) == (flagged, "judge")


def test_a_flag_that_the_judge_lifts_leaves_a_note_and_no_marks():
    verdict = decide(Findings(logprobs(-8), verification=checked(1), judgement=judged(-3)), POLICY)
    assert (verdict.spans, verdict.note) == ([], CLEARED_BY_JUDGE)


@pytest.mark.parametrize("answer", [f"{DOGS[:-1]} [2].", f"{DOGS[:-1]} [9]."])
async def test_a_yes_does_not_clear_a_wrong_citation_even_in_a_stored_record(answer):
    found = await Check(Prompt.of("What should I know?", NUMBERED))(answer)
    mild = structs.replace(found, score=0.6, report=structs.replace(found.report, label="not_enough_info"))
    findings = Findings(logprobs(-8), verification=mild, judgement=judged(-SUREST))
    assert decide(findings.bare(), POLICY).flagged


async def test_a_stream_waits_for_its_end_at_a_citation_that_a_footnote_may_yet_define():
    opening = f"{DOGS[:-1]} [^7]. "
    finding = await Check(Prompt.of("What should I know?", NUMBERED))(f"{opening}More", len(opening))
    assert finding.reason == "unfinished"


margins = st.floats(-9, 9)
verifications = st.none() | st.builds(checked, margins, st.sampled_from(["refute", "not_enough_info"]))


@given(margins, verifications, verifications, st.floats(-SUREST, SUREST))
def test_a_yes_lowers_only_a_mild_doubt_of_the_checkers(margin, verification, objection, vote):
    without = Findings(logprobs(margin), None, verification, objection)
    findings = structs.replace(without, judgement=judged(vote))
    is_mild = verification and verification.report.label != "refute" and verification.score < as_score(2.01)
    if objection or not is_mild:
        assert decide(findings, POLICY).score >= decide(without, POLICY).score
        assert all(a[0] >= b[0] for a, b in zip(*map(calibration.inputs, (findings, without)), strict=True))
    if not objection:
        assert as_score(calibration.inputs(findings)[0][0]) == pytest.approx(
            decide(findings, POLICY).score, abs=2e-3
        )


@pytest.mark.parametrize(("origins", "is_shown"), [(["system", "user"], True), (["user", "index"], False)])
def test_the_explanation_reaches_a_client_unless_the_judge_read_the_index(origins, is_shown):
    judgement = judged(3, explanation="SECRET", origins=origins)
    findings = Findings(logprobs(-8), verification=checked(1), judgement=judgement)
    verdict = decide(findings, POLICY)
    assert verdict.evidence.sentences[0].explanation == "SECRET"
    assert ("SECRET" in repr(expose(verdict, "own"))) == is_shown
    assert "SECRET" in repr(expose(verdict, "full"))
    assert "SECRET" not in repr((verdict.without_text(), findings.bare()))
