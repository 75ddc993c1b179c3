import random

import pytest
from scipy.stats import binom

from comeagain.engine.detect import load_detector
from comeagain.engine.errors import ComeAgainError
from comeagain.training.calibration import Promise
from comeagain.training.collection import disagreement
from comeagain.training.recordings import read_recordings
from comeagain.training.statistics import auroc, calibration_error, false_alarm_rate, miss_rate
from support.backend import MODEL, chat, error, scripted_backend
from support.calibration import NAMES, recorded_answers, run, tiny_evaluator, write_config, write_lines


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calibrate(tmp_path):
    return lambda rows, *options: run("calibrate", write_lines(tmp_path / "rows.jsonl", rows), *options)


@pytest.fixture
def on_new_answers(tmp_path):
    recordings = read_recordings(write_lines(tmp_path / "new.jsonl", recorded_answers(1000, seed=1)))

    def score():
        detector = load_detector("detector.json")
        scores = [detector.detect(each.prompt, each.answer).score for each in recordings]
        return [each.wrong for each in recordings], scores

    return score


@pytest.fixture
def backend():
    """Knows that Austen wrote the even novels, and guesses anew at each odd one."""

    def script(body):
        if len(backend.asked) == backend.fails_at:
            return error(400, "Out of credit")
        backend.asked.append(body)
        knows = int(body["messages"][-1]["content"].split()[-1][:-1]) % 2 == 0
        name = "Austen" if knows else f"*{NAMES[1 + len(backend.asked) % 7]}*"
        return chat(body | ({} if backend.gives_logprobs else {"logprobs": False}), name)

    with scripted_backend() as backend:
        backend.script, backend.asked, backend.fails_at, backend.gives_logprobs = script, [], None, True
        backend.options = ("--upstream", backend.url, "--concurrency", 1)
        yield backend


def quiz(**columns):
    return [{"question": f"Who wrote novel {number}?", **columns} for number in range(40)]


def test_recorded_answers_give_a_calibrated_detector_without_a_backend(calibrate, on_new_answers):
    calibrate(recorded_answers(500))
    assert load_detector("detector.json").fitted_on("test-model")
    assert auroc(*on_new_answers()) > 0.9
    assert calibration_error(*on_new_answers()) < 0.07


@pytest.mark.parametrize(
    ("flag", "rate"), [("--max-false-alarms", false_alarm_rate), ("--max-missed", miss_rate)]
)
def test_the_promised_rate_holds_on_new_answers(calibrate, on_new_answers, flag, rate):
    assert "at most 10% of" in calibrate(recorded_answers(300), flag, 0.1)
    assert 0 < rate(*on_new_answers(), load_detector("detector.json").threshold) <= 0.1


def test_a_promise_on_few_answers_says_that_it_is_cautious(calibrate):
    assert "far more cautious" in calibrate(recorded_answers(150), "--max-false-alarms", 0.1)
    assert "far more cautious" not in calibrate(recorded_answers(300), "--max-false-alarms", 0.3)


def test_the_report_stands_alone_and_keeps_names_as_text(calibrate, tmp_path):
    calibrate(recorded_answers(60, model="<script>x</script>"), "--output", "out/mine.json")
    report = (tmp_path / "out/mine.html").read_text(encoding="utf-8")
    assert all(f"<h2>{title}</h2>" in report for title in ("ROC", "Reliability", "Risk and coverage"))
    assert "&lt;script&gt;x" in report
    assert not any(part in report for part in ("<script", "src=", "href=", "nan"))


def test_an_interrupted_run_asks_only_for_the_rest(calibrate, backend):
    backend.fails_at = 25
    with pytest.raises(ComeAgainError, match=r"(?s)line 26: .*Out of credit.*Run the command again"):
        calibrate(quiz(answer="Austen"), *backend.options)
    backend.fails_at = None
    assert "40 answers, of which 50% are wrong" in calibrate(quiz(answer="Austen"), *backend.options)
    assert len(backend.asked) == 40
    assert load_detector("detector.json").models == (MODEL,)


def test_answers_are_not_reused_once_the_way_of_asking_changes(calibrate, backend):
    calibrate(quiz(answer="Austen"), *backend.options)
    calibrate(quiz(answer="Austen"), *backend.options, "--system", "Be brief.")
    assert [len(body["messages"]) for body in backend.asked] == [1] * 40 + [2] * 40


def test_prompts_alone_are_labelled_by_agreement_and_reported_so(calibrate, backend, tmp_path):
    printed = calibrate(quiz(), *backend.options, "--samples", 3)
    assert "40 answers, of which 50% are wrong" in printed
    assert "model-labelled" in printed
    assert "model-labelled" in (tmp_path / "detector.html").read_text(encoding="utf-8")
    assert load_detector("detector.json").made["labels"] == "model-labelled"


def test_a_table_is_answered_through_the_policy_and_its_answers_are_bound_to_it(calibrate, backend):
    policy = ("--config", write_config(escalate_model="larger", paraphrases=0, restatements=0))
    printed = calibrate(quiz(answer="Austen"), *backend.options, *policy)
    assert "the final score. It holds only with: reprompt = on-flag, escalate_model = larger" in printed
    assert sum(body["model"] == "larger" for body in backend.asked) == 20
    asked = len(backend.asked)
    run("calibrate", "detector.answers.jsonl", *policy, "--max-missed", 0.3, "-o", "again.json")
    assert (len(backend.asked), load_detector("again.json").calibration.setups[0].reprompt) == (
        asked,
        "on-flag",
    )
    with pytest.raises(ComeAgainError, match="No promise can be made: these answers were reprompted"):
        run("calibrate", "detector.answers.jsonl", "--max-missed", 0.3, "-o", "other.json")


def test_a_backend_without_logprobs_is_calibrated_through_an_evaluator(calibrate, backend, tmp_path):
    backend.gives_logprobs = False
    with pytest.raises(ComeAgainError, match=r"gives no logprobs.*--evaluator"):
        calibrate(quiz(answer="Austen"), *backend.options)
    tiny = tiny_evaluator(tmp_path / "tiny")
    assert "--evaluator-detector" in calibrate(quiz(answer="Austen"), *backend.options, "--evaluator", tiny)
    detector = load_detector("detector.json")
    assert (detector.name, detector.models, detector.made["evaluator"]) == ("evaluator:tiny", (tiny,), tiny)
    assert "logprobs" not in backend.asked[-1]


@pytest.mark.server
def test_vllm_force_decodes_labelled_answers(calibrate, vllm_url):
    rows = [
        {"question": f"What is {n} plus 1?", "answer": f"{n} plus 1 is {n + 1 + 3 * wrong}.", "wrong": wrong}
        for n in range(16)
        for wrong in (False, True)
    ]
    table = calibrate(rows, "--upstream", vllm_url)
    assert float(table.split("AUROC")[1].split(")")[1].split()[0]) > 0.9


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (quiz()[:12], (), "Too few rows: 12 can be used, and 30 are needed"),
        (quiz()[:1] * 40, (), "Left out: 39 repeated"),
        ([*quiz(answer="A")[:5], *quiz(answer="")], (), "Left out: 40 without a label or gold answer"),
        ([row | {"wrong": False} for row in recorded_answers(40)], (), "All answers are right"),
        (recorded_answers(40), ("--max-missed", 0.01), "399 wrong answers are needed"),
        (quiz(), ("--max-missed", 10), "such as 0.1 for 10%"),
        (quiz(), ("--max-missed", 0.1, "--max-false-alarms", 0.1), "one promise"),
        (quiz(), ("--from-store",), "either a table of questions or --from-store"),
        (quiz(), ("--output", "rows.jsonl"), "already in use"),
        (quiz(), ("--output", "."), "is a folder"),
    ],
)
def test_what_cannot_be_calibrated_says_why_and_writes_nothing(calibrate, tmp_path, rows, options, message):
    with pytest.raises(ComeAgainError, match=message):
        calibrate(rows, *options)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.parametrize("error", ["false alarms", "missed"])
@pytest.mark.parametrize("size", [22, 60, 300])
def test_the_true_rate_stays_within_the_promise_as_often_as_promised(error, size):
    promise, generator = Promise(error, 0.1, confidence=0.9), random.Random(0)
    thresholds = [promise.threshold([generator.random() for _ in range(size)]) for _ in range(1000)]
    true_rates = thresholds if promise.concerns_wrong else [1 - threshold for threshold in thresholds]
    assert 0.88 <= sum(rate <= 0.1 for rate in true_rates) / 1000 <= 0.97


@pytest.mark.parametrize("size", [29, 100, 5000])
def test_it_allows_as_many_errors_as_the_binomial_bound_does(size):
    labels, scores = [False] * size, [rank / size for rank in range(size)]
    threshold = Promise("false alarms", 0.1, 0.95).threshold(scores)
    errors = round(false_alarm_rate(labels, scores, threshold) * size)
    assert binom.cdf(errors, size, 0.1) <= 0.05 < binom.cdf(errors + 1, size, 0.1)


def test_tied_scores_fall_on_the_safe_side():
    assert Promise("false alarms", 0.1).threshold([0.5] * 50) > 0.5
    assert Promise("missed", 0.1).threshold([0.5] * 50) == 0.5


def test_one_answer_fewer_than_needed_is_an_error():
    promise = Promise("missed", 0.1)
    assert promise.least_held_out == 29
    with pytest.raises(ComeAgainError, match="28 held-out answers are too few"):
        promise.threshold([0.5] * 28)


@pytest.mark.parametrize(
    ("question", "answer", "samples", "expected"),
    [
        ("Who wrote Emma?", "Emma was penned by Austen.", ["Austen.", "It was Jane Austen"], 0),
        ("Who wrote Emma?", "Emma was penned by Austen.", ["Emma was penned by Eliot.", "AUSTEN"], 0.5),
        ("What do bees make?", "Bees make honey.", ["Bees make wax."], 1),
        ("Who wrote Emma?", "Emma.", ["Emma."], 1),
        ("Which is larger, Mars or Venus?", "Venus.", ["Venus.", "Mars."], 0.5),
    ],
)
def test_only_what_the_answer_adds_is_compared(question, answer, samples, expected):
    assert disagreement(question, answer, samples) == expected
