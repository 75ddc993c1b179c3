import asyncio
import re

import msgspec
import pytest

from comeagain.engine.answer import Answer, Token
from comeagain.engine.detect import load_detector
from comeagain.engine.errors import BackendError, Overloaded
from comeagain.engine.findings import Detection, Findings
from comeagain.engine.policy import Policy
from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.reprompt.pause_token import PAUSE
from comeagain.engine.reprompt.rewording import ANSWER_TOKENS, MARKUP_TOKENS, Cache, Options, Tools
from comeagain.engine.reprompt.stage import MAX_MESSAGE, Admission, Reprompting
from comeagain.engine.stages import Attempt, Sampled, Spent, Tokenized, Turn
from comeagain.engine.verdict import Unchecked
from support.reprompting import FAITHFUL, QUESTION, WORKER, paraphrases_for

pytestmark = pytest.mark.anyio


class Model:
    name = "scripted"

    def __init__(self, tuned=False, window=2048, before=None, knows=None, most=5):
        self.tuned, self.window, self.before, self.prompts = tuned, window, before, []
        self.tokenized, self.knows, self.most, self.spent = [], knows, most, Spent()

    def named(self, name):
        self.writer = name
        return self

    async def sample(self, prompt, n=1, **options):
        self.prompts.append(prompt)
        if self.before:
            await self.before(prompt.question)
        if texts := paraphrases_for(prompt.messages[0].text, min(n, self.most)):
            return Sampled([Answer(text) for text in texts], 7, 3)
        return Sampled([Answer("The", [Token("The", -0.1 if prompt.question == self.knows else -2.0)])], 7, 1)

    async def tokenize(self, text):
        self.tokenized.append(text)
        return self.window and Tokenized(1 if self.tuned and text == PAUSE else 10, self.window)


class Shared(dict):
    async def get(self, key):
        return super().get(key)

    async def put(self, key, value):
        self[key] = value


async def work(job):
    return WORKER(job)


async def forever(*_):
    await asyncio.Event().wait()


async def fail(_):
    raise BackendError("Down.")


def stage(shared=None, work=work, **options):
    options = Options(**{"restatements": 0, "selection": "comprehension"} | options)
    return Reprompting(Tools(work, options, Cache(shared=shared)))


def turn(message=QUESTION, owner="", **model):
    return Turn(Prompt.of(message), Model(**model), owner)


POLICY = Policy(load_detector("default"))


def attempt(score, text="The Seine.", truncated=False, threshold=0.5, unchecked=()):
    detection = Detection(score=score, threshold=threshold, unchecked=list(unchecked))
    detection.reason = "not_factual" if score is None else None
    return Attempt(Answer(text, truncated=truncated), Findings(detection), POLICY)


def asking(*attempts):
    async def ask(question, passages=()):
        ask.questions.append(question)
        return attempts[len(ask.questions) - 1]

    ask.questions = []
    return ask


async def test_the_wording_with_the_best_comprehension_is_sent():
    report = await stage().rewrite(turn())
    best = max(report.candidates, key=lambda candidate: candidate.comprehension or 0)
    assert (report.applied, report.reason, report.prompt) == (True, None, best.text)
    assert [candidate for candidate in report.candidates if candidate.chosen] == [best]
    assert [c.text for c in report.candidates if not c.rejected] == [QUESTION, *FAITHFUL]
    assert (report.methods, report.pauses) == (["ig"], 0)


async def test_only_the_question_of_a_long_message_is_shown_to_the_paraphraser_or_changed():
    before, after = "Lyon is old.\r\n```\nx = 1\n```\n", "  Answer in JSON.\n"
    history = (Message("user", "A secret."), Message("assistant", "Noted."))
    asked = Turn(Prompt((*history, Message("user", before + QUESTION + after))), Model())
    report = await stage().rewrite(asked)
    assert report.prompt in [before + text + after for text in FAITHFUL]
    assert {prompt.question for prompt in asked.model.prompts} == {f"Rewrite: {QUESTION}"}
    assert "secret" not in repr(asked.model.prompts)


@pytest.mark.parametrize(
    ("asked", "options", "reason"),
    [
        (turn("Write a poem about rain."), {}, "no_question"),
        (turn("Which river flows through Rome?"), {}, "no_paraphrase"),
        (turn(), {"paraphrases": 0}, "no_paraphrase"),
        (turn("x" * (MAX_MESSAGE + 1)), {}, "too_long"),
        (turn(before=fail), {}, "backend_error"),
        (turn(before=forever), {"deadline": 0.05}, "deadline"),
        (turn(), {"deadline": 0.05, "work": forever}, "deadline"),
    ],
)
async def test_both_modes_say_why_a_prompt_was_left_alone(asked, options, reason):
    flagged = attempt(0.9)
    delivered, retried = await stage(**options).retry(asked, flagged, asking())
    assert delivered is flagged
    for report in (await stage(**options).rewrite(asked), retried):
        assert (report.applied, report.prompt, report.reason) == (False, None, reason)


async def test_the_original_wins_a_tie():
    def tied(job):
        result = WORKER(job)
        for candidate in getattr(result, "candidates", ()):
            candidate.comprehension = 0.5
        return asyncio.sleep(0, result)

    report = await stage(work=tied).rewrite(turn())
    assert (report.reason, report.candidates[0].chosen) == ("original_best", True)


@pytest.mark.parametrize("known", [FAITHFUL[2], f"Here is a factual question. {QUESTION}", None])
async def test_by_default_the_wording_that_the_model_starts_most_surely_is_sent(known):
    report = await stage(selection="confidence", restatements=3).rewrite(turn(knows=known))
    assert (report.prompt, report.reason) == (known, None if known else "original_best")
    assert report.methods == [] and len([c for c in report.candidates if c.confidence]) == 8


async def test_a_wording_that_could_not_be_tried_is_left_behind_and_the_outcome_is_not_cached():
    async def fail_one(text):
        if text == FAITHFUL[0]:
            await fail(text)

    reprompter = stage(selection="confidence")
    assert not (await reprompter.rewrite(turn(before=fail_one, knows=FAITHFUL[0]))).applied
    assert (await reprompter.rewrite(turn(knows=FAITHFUL[0]))).prompt == FAITHFUL[0]


async def test_a_backend_that_gives_one_sample_of_a_call_is_asked_for_the_rest():
    asked = turn(most=1)
    await stage().rewrite(asked)
    assert len(asked.model.prompts) == 5


RAMBLING = (
    "ok so me and my aunt were up late and we got stuck, she is really no help at all and i am so tired. "
    "anyway which river flows thru lyon... also do you like it there? thx, you are great"
)
TALK = (
    "ok so me and my aunt were up late and we got stuck, she is really no help at all and i am so tired. "
    "thx, you are great"
)
DUG_OUT = "anyway which river flows thru lyon?\n\nalso do you like it there?"


@pytest.mark.parametrize(
    ("options", "sent"),
    [({}, f'Background: "{TALK}"\n\n{DUG_OUT}'), ({}, None), ({"drop_chat": True}, DUG_OUT)],
)
async def test_a_buried_question_is_set_apart_and_no_word_is_lost_unless_the_operator_says(options, sent):
    report = await stage(selection="confidence", **options).rewrite(turn(RAMBLING, knows=sent))
    assert report.prompt == sent


async def test_with_no_paraphrases_always_changes_no_word():
    asked = turn(RAMBLING)
    report = await stage(selection="confidence", paraphrases=0, restatements=3, drop_chat=True).rewrite(asked)
    assert (report.applied, asked.model.prompts) == (False, [])


@pytest.mark.parametrize(("budget", "calls", "reason"), [(150, 0, "over_budget"), (350, 4, "original_best")])
async def test_always_tries_only_the_wordings_that_the_budget_pays_for(budget, calls, reason):
    asked = Turn(Prompt.of("Lyon is old. " * 30 + QUESTION), Model(), budget=budget)
    report = await stage(selection="confidence", restatements=3).rewrite(asked)
    assert (len(asked.model.prompts), report.reason) == (calls, reason)


async def test_a_rewrite_that_one_budget_refused_is_not_cached_for_a_larger_one():
    reprompter, prompt = stage(selection="confidence"), Prompt.of("Lyon is old. " * 30 + QUESTION)
    reports = [await reprompter.rewrite(Turn(prompt, Model(), budget=budget)) for budget in (150, 5000)]
    assert [each.reason for each in reports] == ["over_budget", "original_best"]


async def test_always_goes_on_with_restatements_when_the_paraphraser_fails():
    async def fail_to_rewrite(text):
        if text.startswith("Rewrite"):
            await fail(text)

    known = f"Here is a factual question. {QUESTION}"
    asked = turn(before=fail_to_rewrite, knows=known)
    assert (await stage(selection="confidence", restatements=3).rewrite(asked)).prompt == known


async def test_a_formal_passage_is_no_chat_and_is_never_dropped():
    passage = "The city of Lyon lies in the east of France, at the junction of two rivers. " * 3
    report = await stage(selection="confidence", drop_chat=True).rewrite(
        turn(passage + QUESTION, knows=passage + FAITHFUL[0])
    )
    assert report.prompt == passage + FAITHFUL[0]


@pytest.mark.parametrize(
    ("mode", "model", "paused"),
    [
        ("auto", {"tuned": True}, True),
        ("auto", {}, False),
        ("auto", {"tuned": True, "window": None}, False),
        ("force", {"window": None}, True),
        ("off", {"tuned": True}, False),
    ],
)
async def test_pauses_go_only_to_a_backend_that_reads_them_unless_forced(mode, model, paused):
    assert bool((await stage(pauses=mode).rewrite(turn(**model))).pauses) is paused


@pytest.mark.parametrize(("preamble", "counts"), [("", 0), ("Lyon is old. " * 200, 1)])
async def test_the_backend_is_asked_about_the_pause_token_once_and_counts_only_long_prompts(preamble, counts):
    reprompter, turns = stage(restatements=3), [turn(preamble + QUESTION, tuned=True) for _ in range(2)]
    for asked in turns:
        ask = asking(*[attempt(0.95)] * 9)
        await reprompter.retry(asked, attempt(0.9), ask)
        # A long prompt has two layouts too.
        assert len(ask.questions) == 7 + 2 * counts and all(PAUSE in question for question in ask.questions)
    assert [len(asked.model.tokenized) for asked in turns] == [1 + 2 * counts, 2 * counts]


async def test_another_model_can_write_the_paraphrases():
    asked = turn()
    await stage(paraphrase_model="large").rewrite(asked)
    assert asked.model.writer == "large"


async def test_pauses_go_to_a_tuned_model_within_its_context_window():
    message = "Write about life in towns and on farms."
    roomy = await stage().rewrite(turn(message, tuned=True))
    tight = await stage().rewrite(turn(message, tuned=True, window=10 + MARKUP_TOKENS + ANSWER_TOKENS + 5))
    assert roomy.prompt.replace(f" {PAUSE}", "") == message
    assert roomy.prompt.count(PAUSE) == roomy.pauses > 5 >= tight.pauses > 0


async def test_a_repeat_is_cached_for_its_owner_alone_across_replicas():
    shared = Shared()
    reprompter = stage(shared)
    first = await reprompter.rewrite(turn(owner="ann"))
    for replica in (reprompter, stage(shared)):
        again = await replica.rewrite(turn(owner="ann", before=fail))
        assert (again.cached, again.prompt) == (True, first.prompt)
        assert (await replica.rewrite(turn(owner="bob", before=fail))).reason == "backend_error"


async def test_the_cache_drops_its_least_recently_used_entries_and_ignores_damaged_ones():
    cache = Cache(shared=None, max_bytes=25)
    for key in "aba" + "c":
        await cache.put(key, "ten bytes")
    assert [await cache.get(key, str) for key in "abc"] == ["ten bytes", None, "ten bytes"]
    assert await Cache(shared=Shared(a=b"{broken")).get("a", str) is None


async def test_under_load_a_prompt_goes_as_written_without_waiting():
    reprompter, started = stage(concurrency=1), asyncio.Event()

    async def hold(_):
        started.set()
        await forever()

    busy = asyncio.create_task(reprompter.rewrite(turn(before=hold)))
    await started.wait()
    assert (await reprompter.rewrite(turn())).reason == "overloaded"
    busy.cancel()
    await asyncio.gather(busy, return_exceptions=True)
    assert (await reprompter.rewrite(turn())).applied


def test_a_missed_deadline_admits_fewer_until_one_is_met():
    admission = Admission(2)
    with pytest.raises(TimeoutError), admission.place():
        raise TimeoutError
    with admission.place(), pytest.raises(Overloaded), admission.place():
        pass
    with admission.place(), admission.place():
        pass


async def test_a_stored_report_holds_none_of_the_users_words():
    report = await stage().rewrite(turn(tuned=True))
    assert not re.search(rb"river|Lyon|start", msgspec.json.encode(report.without_text()))


async def test_on_flag_delivers_the_lowest_risk_answer_with_a_less_hopeful_score():
    ask = asking(attempt(0.8), attempt(0.1, "The Rhone."), None, attempt(None))
    best, report = await stage().retry(turn(), attempt(0.9), ask)
    assert ask.questions == FAITHFUL
    assert (best.answer.text, best.verdict.flagged, report.prompt) == ("The Rhone.", False, FAITHFUL[1])
    assert 0.1 < best.verdict.score < 0.5
    assert [c.risk for c in report.candidates if not c.rejected] == [0.9, 0.8, 0.1, None, None]


@pytest.mark.parametrize(
    "lucky",
    [
        attempt(0.58, "The Loire."),
        attempt(0.01, "The Seine."),
        attempt(0.01, "The", truncated=True),
        attempt(0.01, "The Loire.", unchecked=[Unchecked("evidence", "deadline")]),
        attempt(0.2, "The Loire.", threshold=0.1),
    ],
    ids=["small lead", "same answer", "cut off", "unchecked", "further above its own threshold"],
)
async def test_on_flag_keeps_the_first_answer_unless_another_is_really_better(lucky):
    flagged = attempt(0.6)
    best, report = await stage().retry(turn(), flagged, asking(lucky, *[attempt(0.95, "The Po.")] * 3))
    assert best is flagged
    assert (report.applied, report.reason) == (False, "no_better_answer")


@pytest.mark.parametrize(
    ("question", "first", "again", "wins"),
    [
        ("Which actor played Ross Poldark?", "John Gielgud.", "The actor who played Ross Poldark.", False),
        ("Which actor played Ross Poldark?", "John Gielgud.", "Which actor plays Ross Poldark?", False),
        ("Wer schrieb den Roman Momo?", "Erich Kästner.", "Er schrieb den Roman Momo.", False),
        ("Which actor played Ross Poldark?", "John Gielgud.", "Robin Ellis played Ross Poldark.", True),
        ("Is Paris or Lyon larger?", "Lyon, by a million people.", "Paris.", True),
        ("Is Paris or Lyon larger?", "Lyon is larger than Paris.", "Paris is larger than Lyon.", True),
        ("Is Paris in France?", "It is in Texas.", "Yes, Paris is in France.", True),
        ("Ann won the race.\n\nWho won the race?", "Bob won the race.", "Ann won the race.", True),
    ],
)
async def test_an_echo_of_the_question_is_no_better_answer(question, first, again, wins):
    ask = asking(attempt(0.01, again))
    best, _ = await stage(restatements=1, paraphrases=0).retry(turn(question), attempt(0.9, first), ask)
    assert (best.answer.text, best.verdict.flagged) == ((again, False) if wins else (first, True))


async def test_on_flag_asks_only_the_best_paraphrases():
    ask = asking(attempt(0.95), attempt(0.95))
    _, report = await stage(retries=2).retry(turn(), attempt(0.9), ask)
    ranked = sorted(report.candidates[1:], key=lambda candidate: -(candidate.comprehension or 0))
    assert ask.questions == [candidate.text for candidate in ranked[:2]]


async def test_on_flag_restates_a_question_whose_paraphrases_come_too_late():
    ask = asking(*[attempt(0.6, "The Rhone.")] * 3)
    best, report = await stage(restatements=3, deadline=0.4).retry(turn(before=forever), attempt(0.9), ask)
    assert (best.answer.text, report.applied) == ("The Rhone.", True)


async def test_on_flag_writes_no_paraphrase_once_a_restatement_is_clear():
    asked, ask = turn(), asking(*[attempt(0.05, "The Rhone.")] * 3)
    best, _ = await stage(restatements=3).retry(asked, attempt(0.9), ask)
    assert (best.verdict.flagged, asked.model.prompts) == (False, [])


async def test_on_flag_writes_no_paraphrase_once_the_budget_is_spent():
    asked, ask = turn(), asking(*[attempt(0.95)] * 3)
    asked.model.spent.tokens = asked.budget
    await stage(restatements=3).retry(asked, attempt(0.9), ask)
    assert (len(ask.questions), asked.model.prompts) == (1, [])


async def test_a_question_in_another_language_is_restated_without_english():
    question, ask = "¿Cuál es la capital de Perú?", asking(*[attempt(0.95)] * 3)
    await stage(restatements=3).retry(turn(question), attempt(0.9), ask)
    assert len(ask.questions) == 2
    assert not any(re.search(r"\w", asked.replace(question, "")) for asked in ask.questions)


async def test_on_flag_restates_a_question_that_has_no_faithful_paraphrase():
    before, question = "Rome is old.\n", "Which river {flows} through Rome?"
    ask = asking(attempt(0.9), attempt(0.05, "The Tiber."), attempt(0.8))
    best, report = await stage(restatements=3).retry(turn(before + question), attempt(0.9), ask)
    assert len(set(ask.questions)) == 3
    assert all(asked.startswith(before) and question in asked for asked in ask.questions)
    assert (best.answer.text, report.prompt) == ("The Tiber.", ask.questions[1])
    assert [(c.risk, c.chosen) for c in report.candidates if c.restated] == [
        (0.9, False),
        (0.05, True),
        (0.8, False),
    ]


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        ("Complete the sequence: Johnson, Nixon, Ford?", 3),
        ("In which county is Wentworth", 3),
        ("Translate this: who is he?", 0),
        ("Write a haiku about rivers.", 0),
    ],
)
async def test_a_one_line_question_is_restated_even_where_it_cannot_be_paraphrased(message, asked):
    ask = asking(*[attempt(0.95)] * 3)
    _, report = await stage(restatements=3).retry(turn(message), attempt(0.9), ask)
    assert (len(ask.questions), report.reason) == (asked, "no_better_answer" if asked else "no_question")
    assert [c.text for c in report.candidates if c.original] == [message][:asked]
