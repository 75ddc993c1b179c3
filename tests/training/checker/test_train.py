"""`comeagain train`, on a tiny model that can learn one word."""

import json
import random
import shutil

import pytest
from typer.testing import CliRunner

from comeagain import Guard, Settings
from comeagain.cli.main import build_app
from comeagain.engine.errors import ComeAgainError
from comeagain.engine.verify.claims import CheckedClaim, Place
from comeagain.engine.verify.reading import Threshold, length_of
from comeagain.models.checker.folder import ENGLISH, read_card
from comeagain.training.checker import loop
from comeagain.training.checker.examples import Labelled
from comeagain.training.checker.run import Recipe, train
from comeagain.training.checker.threshold import Scored, fit_threshold
from support.backend import scripted_backend
from support.checkers import tiny_base
from support.servers import models_in_a_thread

SHOP = "The shop opens at nine."


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    rows = (
        {
            "context": f"{SHOP} {number}",
            "answer": f"It opens at {hour}.",
            "spans": spans,
            "wrong": bool(spans),
        }
        for number in range(30)
        for hour, spans in (("nine", []), ("ten", [[12, 15]]))
    )
    (folder / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "own.jsonl"), tiny_base(folder / "base")


def run(table, *flags):
    arguments = ["train", table, "--held-out", table, "--share", 1, *flags]
    return CliRunner().invoke(build_app(("train",)), list(map(str, arguments)), catch_exceptions=False).stdout


def test_a_trained_folder_is_served_and_can_be_trained_further(given, tmp_path):
    table, base = given
    said = run(table, "--base", base, "--steps", 12, "--learning-rate", 0.03, "--out", tmp_path / "first")
    assert "After: catches 30 of 30" in said and "Before" not in said
    said = run(table, "--checker-model", tmp_path / "first", "--steps", 1, "--out", tmp_path / "second")
    assert "Before: catches 30 of 30" in said and read_card(tmp_path / "second").steps == 13
    with pytest.raises(ComeAgainError, match="already holds a checker"):
        run(table, "--out", tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    own = {"checker_model": str(tmp_path / "second"), "evidence_deadline": 300}
    with (
        scripted_backend() as backend,
        models_in_a_thread(Settings(**own)) as url,
        Guard(Settings(upstream=backend.url, model_service=url, **own)) as guard,
    ):
        verdict = guard.check("", "It opens at ten.", context=SHOP)
    assert verdict.flagged and "ten" in verdict.spans[0].text


def test_an_english_checker_is_not_trained_on_answers_that_it_would_never_be_given(tmp_path):
    german = "Der Laden öffnet jeden Morgen um neun Uhr und schließt am Abend."
    (tmp_path / "own.jsonl").write_text(json.dumps({"context": german, "answer": german, "wrong": False}))
    with pytest.raises(ComeAgainError, match="reads only English"):
        train(Recipe([str(tmp_path / "own.jsonl")], start=str(ENGLISH)), tmp_path / "out", print)


def test_a_stopped_run_carries_on(given, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    monkeypatch.setattr(loop, "EXAMPLES_A_STEP", 2)
    recipe, steps = Recipe([given[0]], [1], [given[0]], base=given[1], steps=3), []

    def report(title, step, *_):
        steps.append(step)
        if steps == [1, 2]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path, report)
    assert (train(recipe, tmp_path, report).card.steps, steps) == (3, [1, 2, 2, 3])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter.safetensors", "checker.json"]


def test_the_threshold_flags_the_same_share_of_short_and_long_right_answers():
    rng = random.Random(0)

    def scored(size):
        log_odds = rng.gauss(0.16 * length_of("a" * size), 0.3)
        return Scored(
            Labelled("a" * size, []), [CheckedClaim(Place(0, size), "", "supported", log_odds, Threshold())]
        )

    short, long = ([scored(size) for _ in range(1000)] for size in (50, 1600))
    threshold = fit_threshold([*short, *long], 0.1)
    for own in (short, long):
        assert sum(each.is_flagged(threshold) for each in own) == pytest.approx(100, abs=15)
