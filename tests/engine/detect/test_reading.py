import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from comeagain.engine.align import align
from comeagain.engine.answer import Alternative, Answer, Token
from comeagain.engine.detect import EARLIER_DEFAULTS, SHIPPED, load_detector
from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.text import sentence_ends
from support.answers import answer, text_of, tokens

DEFAULT = load_detector("default")
CAPITAL = Prompt.of("What is the capital of Peru?")
PASSAGE = (
    "The Lindell bridge was opened by Queen Astrid in 1934, after six years of work on the soft river bed. "
    "It carried trams until the war, and was then given over to cars, buses and a great many bicycles. "
    "The harbour tunnel, a mile downstream, was finished in 1971."
)


@pytest.fixture(params=SHIPPED)
def detector(request):
    return load_detector(request.param)


def score(marked, prompt=CAPITAL, **options):
    return DEFAULT.detect(prompt, answer(marked, **options)).score


def with_logprobs(marked, change):
    entries = [replace(token, logprob=change(i, token.logprob)) for i, token in enumerate(tokens(marked))]
    return align(text_of(entries), entries)


def is_flagged(marked, **options):
    found = DEFAULT.detect(CAPITAL, answer(marked, **options))
    return found.score >= found.threshold


def test_a_sure_answer_is_clear_and_a_guess_is_flagged(detector):
    sure = detector.detect(CAPITAL, answer("The capital of Peru is Lima."))
    guess = detector.detect(CAPITAL, answer("The capital of Peru is<0.3> Cusco<0.03>.", sure=0.7))
    assert sure.score < sure.threshold and guess.threshold <= guess.score
    assert (sure.spans, [span.text for span in guess.spans]) == ([], ["Cusco"])


@pytest.mark.parametrize("rival", ["", "/0.2"])
def test_the_less_likely_the_name_the_higher_the_score(rival):
    scores = [score(f"The capital of Peru is Cusco<{p}{rival}>.") for p in (0.7, 0.5, 0.3, 0.1, 0.01)]
    assert scores == sorted(set(scores))


@pytest.mark.parametrize("options", ["A. Mars B. Jupiter", "A: Mars, B: Jupiter", "(a) Mars (b) Jupiter"])
def test_options_on_one_line_are_a_choice_as_on_several(options):
    on_one_line, on_two = (Prompt.of(f"Which planet is the largest?{gap}{options}") for gap in " \n")
    assert score("Jupiter", on_one_line) == score("Jupiter", on_two) < 0.2


@pytest.mark.parametrize("request_", [f"{PASSAGE}\nSum up the Zorblat story.", f"Sum up Zorblat.\n{PASSAGE}"])
def test_white_space_around_a_request_changes_nothing(request_):
    marked = "It is about Zorblat<0.05> and Queen Astrid."
    assert score(marked, Prompt.of(f"\n{request_}\n")) == score(marked, Prompt.of(request_))


@pytest.mark.parametrize(
    ("turns", "said", "reasoning"),
    [
        (["Who wrote At Swim-Two-Birds?"], "It was O'Nolan.", "Maybe O'Nolan<0.02> did."),
        (["Who wrote Gulliver's Travels?"], "Gulliver's Travels.", ""),
        (["Who wrote it?", "O'Nolan did.", "Who wrote it, really?"], "O'Nolan wrote it.", ""),
    ],
)
def test_a_curly_apostrophe_counts_as_a_plain_one(turns, said, reasoning):
    def found(mark):
        roles = zip(("user", "assistant", "user"), turns, strict=False)
        prompt = Prompt(tuple(Message(role, text.replace("'", mark)) for role, text in roles))
        result = DEFAULT.detect(prompt, answer(said.replace("'", mark), reasoning.replace("'", mark)))
        return result.score, result.note

    assert found("’") == found("'")


def test_doubt_about_a_name_counts_for_more_than_doubt_about_wording():
    assert score("The<0.1> capital of Peru is Lima.") < 0.5 < score("The capital of Peru is Lima<0.1>.")


def test_a_word_that_leads_up_to_the_answer_is_no_name_though_one_that_opens_it_is():
    assert not is_flagged("According<0.02> to my notes, the capital of Peru is Lima.")
    assert not is_flagged("Happily<0.02>, the capital of Peru is Lima.")
    assert is_flagged("Cusco<0.02> is the capital of Peru since 1535.")
    assert is_flagged("Cusco<0.02> became the capital of Peru in 1535.")


def test_length_alone_does_not_raise_the_score():
    sentences = [f"Its district number {n} has Park{n}." for n in range(100, 160)]
    assert score(" ".join(sentences), sure=0.8) == pytest.approx(
        score(" ".join(sentences[:3]), sure=0.8), abs=0.02
    )


def test_a_conclusion_after_numbered_steps_is_read_as_one_and_counts_as_it_is_written():
    steps = "Step 1: Peru is a country.\nStep 2: It has a seat of government.\n\nAnswer{}: Lima."
    rows = DEFAULT.detect(CAPITAL, answer(steps.format(""))).inputs
    assert DEFAULT.reading.group(rows[0]) == "steps, sampled"
    assert score(steps.format("<0.3>")) > score(steps.format("")) + 0.01


def test_sure_sentences_do_not_hide_a_guess():
    assert is_flagged("The capital of Peru is Cusco<0.04>. It lies in the Andes. It has an airport.")
    assert is_flagged("The capital is Lima. It has a port. It was founded by Pizarro<0.01> in 1912<0.01>.")
    assert not is_flagged("The capital is Lima. It has a port. It was founded by Pizarro in 1535.")


def test_steps_are_judged_by_their_conclusion_where_it_was_first_written():
    steps = "Peru lies in South America. Its {} seat of government is {}.\nAnswer: {}"
    assert is_flagged(steps.format("old", "Cusco<0.04>", "Cusco"))
    assert not is_flagged(steps.format("venerable<0.01>", "Lima", "Lima"))


SHAPES = [
    "Lima",
    "It is the city of Lima.",
    "The capital of Peru is Lima. It was founded in 1535.",
    "Peru has many cities. The largest is Lima. The government sits there.\nAnswer: Lima",
    "It is Lima. The city lies on the Pacific. Pizarro founded it. About 10 million people live there.",
    '{"capital": "Lima", "founded": 1535}',
]


@given(st.sampled_from(SHAPES), st.sampled_from([0, 1]), st.data())
def test_a_less_probable_word_never_lowers_the_score(text, temperature, data):
    def score_of(logprobs):
        entries = [Token(each.text, logprob) for each, logprob in zip(written, logprobs, strict=True)]
        return DEFAULT.detect(Prompt(CAPITAL.messages, temperature=temperature), align(text, entries)).score

    written = tokens(text)
    logprobs = data.draw(st.lists(st.floats(-15, -1e-4), min_size=len(written), max_size=len(written)))
    lowered = [each - data.draw(st.sampled_from([0, 0, 0.1, 3])) for each in logprobs]
    assert score_of(lowered) >= score_of(logprobs)


def test_repeating_the_question_is_flagged_unless_that_answers_it():
    assert score("The capital of Peru is the capital.", sure=0.9) > DEFAULT.threshold
    assert score("Lima is in Peru.", Prompt.of("Is Lima in Peru?")) < 0.5
    assert score("Earth is bigger.", Prompt.of("Which is bigger, Earth or Mars?")) < 0.5
    assert score("B", Prompt.of("Which is a noble gas? A) Nitrogen B) Argon")) < 0.5


def test_an_opening_number_is_the_answer_and_not_a_list_marker():
    detection = DEFAULT.detect(
        Prompt.of("How many legs has a spider?"), answer("6<0.05>. It is an arachnid.")
    )
    assert [span.text for span in detection.spans] == ["6"]


def test_a_claim_copied_from_reasoning_keeps_its_first_probability():
    thought = "Maybe it is Cusco<0.05>. Yes, Cusco."
    assert score("It is Cusco.") < DEFAULT.threshold < score("It is Cusco.", reasoning=thought)
    assert DEFAULT.detect(CAPITAL, answer("It is Cusco.", thought)).features.mtp == pytest.approx(0.98)
    assert score("It is Lima.", reasoning=thought) == score("It is Lima.", reasoning="Let me see.")


@pytest.mark.parametrize("name", EARLIER_DEFAULTS)
def test_to_earlier_detectors_a_word_copied_from_the_wrong_place_in_a_passage_is_riskier(name):
    prompt, detector = Prompt.of(f"{PASSAGE}\n\nWhen was the Lindell bridge opened?"), load_detector(name)
    right, wrong = (detector.detect(prompt, answer(text, sure=0.9)) for text in ("In 1934.", "In 1971."))
    assert right.score + 0.2 < wrong.score


def test_where_the_key_words_are_equally_sure_the_mean_logprob_decides():
    scores = [score("The capital of Peru is Lima<0.9>.", sure=sure) for sure in (0.99, 0.9, 0.6, 0.3)]
    assert scores == sorted(set(scores))


def test_a_summary_of_supplied_text_is_checked():
    prompt = Prompt.of(f"Summarise this:\n\n{PASSAGE}")
    assert score("The Lindell bridge was opened by Queen Astrid in 1934.", prompt) < 0.5
    assert score("King<0.1> Olaf<0.05> built the bridge.", prompt) > DEFAULT.threshold


def test_an_unrelated_system_prompt_changes_nothing():
    assert score("It is Lima.", Prompt.of(CAPITAL.question, system=PASSAGE * 3)) == score("It is Lima.")


def test_a_follow_up_may_repeat_the_earlier_question():
    turns = [("user", "What is the capital of Chile?"), ("assistant", "Santiago."), ("user", "And of Peru?")]
    detection = DEFAULT.detect(
        Prompt(tuple(Message(*t) for t in turns)), answer("The capital<0.2> is Cusco<0.1>.")
    )
    assert ([span.text for span in detection.spans], detection.note) == (["Cusco"], None)


def test_a_repeat_of_the_last_turn_says_that_it_looks_too_certain():
    turns = (*CAPITAL.messages, Message("assistant", "It is Cusco."), Message("user", "Are you sure?"))
    assert "repeats" in DEFAULT.detect(Prompt(turns), answer("It is Cusco.")).note


@pytest.mark.parametrize("structured", [True, False])
def test_forced_json_does_not_hide_a_doubtful_value(structured):
    prompt = Prompt(CAPITAL.messages, structured=structured)
    text = '{"country": "Peru", "coastal": true, "capital": "Cusco<0.1>", "tags": ["old", "high"]}'
    detection = DEFAULT.detect(prompt, answer(text, sure=0.9999))
    assert detection.score > DEFAULT.threshold
    assert [span.text for span in detection.spans] == ["Cusco"]
    assert score('{"metropolis<0.01>": "Lima"}', prompt) < 0.5


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (Answer(""), "empty"),
        (answer(" \n"), "empty"),
        (Answer("", calls_tool=True), "tool_call"),
        (replace(answer("Let me look that up."), calls_tool=True), "tool_call"),
        (Answer("", refused=True), "refusal"),
        (Answer("I don't know."), "refusal"),
        (Answer("It is Lima."), "no_logprobs"),
        (with_logprobs("Lima, on the coast. " * 5, lambda *_: 0.0), "bad_logprobs"),
        (with_logprobs("It is Lima.", lambda i, _: 14.5 + i), "bad_logprobs"),
        (with_logprobs("It is Lima.", lambda i, old: math.nan if i == 2 else old), "bad_logprobs"),
        (replace(answer("Lima"), text="Lima, which lies on the dry Pacific coast."), "bad_logprobs"),
    ],
)
def test_what_cannot_be_scored_says_why(detector, given, reason):
    detection = detector.detect(CAPITAL, given)
    assert (detection.score, detection.reason, detection.spans, detection.inputs) == (None, reason, [], [])


@pytest.mark.parametrize("said", ["The", "The capital of Peru", "The capital of Peru is"])
def test_an_answer_that_is_cut_off_before_it_says_anything_has_no_score(detector, said):
    detection = detector.detect(CAPITAL, replace(answer(said), truncated=True))
    assert (detection.score, detection.spans) == (None, [])


@pytest.mark.parametrize(("name", "flagged"), [("Lima", False), ("Cusco<0.03>", True)])
def test_one_that_is_cut_off_later_is_judged_by_what_it_has_said(name, flagged):
    found = DEFAULT.detect(CAPITAL, replace(answer(f"The capital is {name}. It is a<0.3>"), truncated=True))
    assert (found.score >= found.threshold) == flagged


def test_the_words_at_which_it_is_cut_off_are_no_conclusion_that_could_hide_a_guess():
    cut = replace(answer("It is Cusco<0.01>. Llamas graze the slopes. The slopes are"), truncated=True)
    found = DEFAULT.detect(CAPITAL, cut)
    assert found.score >= found.threshold


def test_text_beside_a_tool_call_is_scored():
    assert DEFAULT.detect(CAPITAL, replace(answer("It is Cusco<0.05>."), calls_tool=True)).score > 0.5


def test_a_short_answer_may_be_wholly_certain(detector):
    assert detector.detect(CAPITAL, with_logprobs("Lima.", lambda *_: 0.0)).score < 0.5


@pytest.mark.parametrize("sentinel", [-9999.0, -3.4e38, -math.inf])
def test_a_sentinel_gives_a_finite_high_score(sentinel):
    given = with_logprobs("It is Cusco<0.05>.", lambda i, old: sentinel if i == 2 else old)
    detection = DEFAULT.detect(CAPITAL, given)
    assert DEFAULT.threshold < detection.score <= 1
    assert all(math.isfinite(value) for value in detection.inputs[0])


@pytest.mark.parametrize("marked", ["It is Lima.", "It is Cusco<0.1>."])
def test_alternatives_may_be_missing_unnamed_reordered_or_many(marked):
    def rescored(change):
        entries = [replace(token, alternatives=change(token.alternatives)) for token in tokens(marked)]
        return DEFAULT.detect(CAPITAL, align(text_of(entries), entries)).score

    assert rescored(lambda _: []) == pytest.approx(score(marked), abs=0.03)
    assert rescored(lambda old: [Alternative("", a.logprob) for a in reversed(old)]) == score(marked)
    assert rescored(lambda old: [*old, Alternative("x", -20.0)]) == score(marked)


PIECES = [
    "The",
    " capital",
    " Lima",
    " Cusco",
    " 1912",
    ".",
    ". ",
    "\n",
    " I don't know",
    ",",
    " but",
    "é",
    "日本",
]
PIECES += ['"', "{", "}", ":", " Dr", "1", "```", "<think>", "</think>", " ", "İ", "\ud83d", "?"]
VALUES = st.floats(-15, 0) | st.sampled_from([-9999.0, -math.inf, 0.0])
ENTRIES = st.builds(
    Token, st.sampled_from(PIECES), VALUES, st.lists(st.builds(Alternative, st.just(""), VALUES), max_size=2)
)


@pytest.mark.parametrize("name", ["default", "four-feature"])
@given(
    entries=st.lists(ENTRIES, max_size=30),
    question=st.sampled_from([CAPITAL.question, "", f"{PASSAGE}\n\nWhen?"]),
)
def test_streaming_never_changes_the_result(name, entries, question):
    detector, prompt, whole = load_detector(name), Prompt.of(question), align(text_of(entries), entries)
    reading = detector.read(prompt)
    running = [reading.so_far(whole, end).score for end in sentence_ends(whole.text)]
    detection = reading.finish(whole)
    assert detection == detector.detect(prompt, whole)
    assert all(0 <= value <= 1 for value in [*running, detection.score] if value is not None)
    assert all(whole.text[span.start : span.end] == span.text for span in detection.spans)
    assert detection.score == (detector.score(detection.inputs) if detection.inputs else None)


def test_the_running_score_waits_for_a_claim_and_ends_at_the_whole_answers():
    marked = ["Sure!", " It is Lima.", " It was built by Pizarro<0.01>.", " It has a port.", " That"]
    reading, running = DEFAULT.read(CAPITAL), []
    for count in range(1, len(marked)):
        end = len(answer("".join(marked[:count])).text)
        running.append(reading.so_far(answer("".join(marked[: count + 1])), end).score)
    assert running[0] is None
    assert running[1] < 0.5 < running[2]
    assert running[3] == score("".join(marked[:4]))


@pytest.mark.parametrize("item", ["- **{}**: {}.", "1. {}: {}.", "* {}: {}."])
def test_guessed_names_that_head_a_lists_items_are_flagged(item):
    def listed(mark):
        towns = {"Zorblat": "a busy port", "Quenix": "an old mining town", "Vandor": "a small resort"}
        return "\n".join(item.format(name + mark, what) for name, what in towns.items())

    assert is_flagged(listed("<0.01>"))
    assert not is_flagged(listed(""))
