"""Files that commits 746aaf5 and 80f2700 wrote open whole. The `write` scripts say how they were made."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from comeagain import Guard, Settings
from comeagain.engine.detect import load_detector
from comeagain.engine.verify.search import SearchQuery
from comeagain.models.tuned import read_record
from comeagain.sources.index import DocumentIndex
from comeagain.training.datasets import read_questions
from comeagain.training.journal import Journal, deliver
from comeagain.training.recordings import read_recordings
from support.backend import MODEL, error, scripted_backend
from support.calibration import run
from support.proxy import serving

FILES = Path(__file__).parent / "files"
FORMAT_2 = FILES.parent / "format2"
KEYS = ["first-key", "second-key"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))


@pytest.fixture
def silent():
    """A backend that lists its model and answers nothing."""
    with scripted_backend() as backend:
        backend.script = lambda body: error(500, "This was asked before.")
        yield backend


def read(name):
    return json.loads(Path(name).read_text())


def holds(new, old):
    """Whether `new` is `old`, but for keys that were added."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("name", ["detector.json", "four.json"])
def test_a_detector_gives_recorded_answers_the_same_verdicts(name):
    lines = run("score", "detector.answers.jsonl", "--detector", name, "--limit", 12).splitlines()
    expected = read("scores.json")[name]
    verdicts = [{key: json.loads(line)["hallucination"][key] for key in expected[0]} for line in lines]
    assert verdicts == [each | {"score": pytest.approx(each["score"], abs=0.001)} for each in expected]


def test_recorded_answers_keep_every_field():
    written = [json.loads(line) for line in Path("detector.answers.jsonl").read_text().splitlines()]
    assert holds(msgspec.to_builtins(read_recordings(Path("detector.answers.jsonl"))), written)


@pytest.mark.parametrize("detector", ["default", "detector.json"])
def test_calibrate_goes_on_from_the_answers_that_it_had_kept(silent, detector):
    printed = run("calibrate", "questions.csv", "--upstream", silent.url, "--detector", detector)
    assert "60 answers" in printed
    assert load_detector("detector.json").fitted_on(MODEL)


def test_an_sqlite_store_lists_the_same_records(silent):
    settings = Settings(
        upstream=silent.url, store="verdicts.db", api_keys=KEYS, store_days=36_500, expose="full"
    )
    with serving(settings.model_copy(update={"store_text": True})) as proxy:
        for key, old in read("verdicts.listed.json").items():
            listed = proxy.get("/v1/hallucination/recent", headers={"authorization": f"Bearer {key}"}).json()
            assert holds(listed["data"], old)


def test_its_feedback_is_calibrated_on_exported_and_replayed():
    assert "New: new" in run("calibrate", "--from-store", "--store", "verdicts.db", "-o", "new.json")
    run("export", "--store", "verdicts.db", "--out", "records.jsonl")
    replayed = json.loads(
        run("replay", "records.jsonl", "--detector", "claims", "--evidence", "off", "--json")
    )
    assert (replayed["answers"], replayed["labelled"]) == (46, 43)


def test_an_index_is_searched(models):
    with Guard(Settings(index="index", evaluator="gpt2", model_service=models)) as guard:
        verdict = guard.check("How much does the Pro plan cost?", "The Pro plan costs 40 euros a month.")
    assert verdict.flagged and not verdict.unchecked
    assert "24 euros" in verdict.evidence.sentences[0].quote


def test_saved_results_print_the_same_figures():
    def figures(text):
        rows = (line.split(" | ") for line in text.split("\n\n")[0].splitlines()[2:])
        return {row[1]: (row[2], row[3].split()[0]) for row in rows}

    printed = run("eval", "reprompt", "--out", "reprompt-results")
    assert figures(printed) == figures(Path("reprompt-results.md").read_text())


@pytest.mark.anyio
async def test_a_journal_answers_what_it_was_asked_and_its_results_still_pair(silent):
    questions = read_questions("rivers.csv")
    saved = read("reprompt-results/untuned.as-asked.json")["outcomes"]
    with closing(Journal(Path("reprompt-results/calls.db"))) as journal:
        async with journal.guard(Settings(upstream=silent.url)) as guard:
            answers = [(await deliver(journal.pipeline(guard, each, MODEL))).answer for each in questions]
    graded = {each.id: each.is_right(answer.text) for each, answer in zip(questions, answers, strict=True)}
    assert graded == {name: outcome["right"] for name, outcome in saved.items()}
    assert all(answer.tokens for answer in answers)


def test_a_tuning_record_keeps_every_field():
    written = read("tuned/comeagain-tuning.json")
    assert holds(json.loads(msgspec.json.encode(read_record("tuned"))), written)


def test_a_detector_of_format_2_gives_recorded_answers_the_same_verdicts():
    detector = FORMAT_2 / "detector.json"
    lines = run("score", "detector.answers.jsonl", "--detector", detector, "--limit", 12).splitlines()
    expected = read(FORMAT_2 / "scores.json")
    verdicts = [{key: json.loads(line)["hallucination"][key] for key in expected[0]} for line in lines]
    assert verdicts == [each | {"score": pytest.approx(each["score"], abs=0.001)} for each in expected]


@pytest.mark.anyio
async def test_an_index_of_format_2_is_searched():
    index = DocumentIndex(shutil.copytree(FORMAT_2 / "index", Path("index-2")))
    found = await index.search(SearchQuery("How much does the Pro plan cost?"), 3)
    assert "24 euros" in found[0].text
