"""A checker on another server reads pairs as it would here."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import transformers
from aiohttp import web

from comeagain import Guard, Settings
from comeagain.engine.errors import ComeAgainError, Overloaded
from comeagain.models import served_checker
from comeagain.models.entailment import load_checker
from comeagain.models.served_checker import CheckerServer, ServedChecker
from support.backend import error, scripted_backend
from support.proxy import free_port

PAIRS = [("The shop opens at nine.", "It opens at nine."), ("Cats purr. " * 400, "Dogs fly.")]


def served_by(folder, url):
    return ServedChecker(CheckerServer(folder, url, None, 30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("checker"), {"hidden_size": 128, "intermediate_size": 128}
    torch.manual_seed(0)
    config = transformers.RobertaConfig(
        **shape,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=514,
        type_vocab_size=1,
        initializer_range=0.2,
    )
    transformers.RobertaForSequenceClassification(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def server(folder, tokenizer):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)

    @torch.inference_mode()
    def script(body):
        tokens = body.get("input") or tokenizer(body["inputs"], truncation=True)["input_ids"]
        rows = [model(torch.tensor([row])).logits[0].softmax(0).tolist() for row in tokens]
        if "input" in body:
            return {"data": [{"index": index, "probs": row} for index, row in enumerate(rows)][::-1]}
        return web.json_response([[{"label": f"LABEL_{n}", "score": row[n]} for n in (1, 0)] for row in rows])

    with scripted_backend() as backend:
        backend.script = script
        yield backend


@pytest.mark.parametrize("route", ["classify", "predict"])
def test_the_readings_are_those_of_the_local_model(folder, server, route):
    served = served_by(folder, f"{server.url}/{route}").read(PAIRS)
    local = load_checker(folder).read(PAIRS)
    assert [each.entailment for each in served] == pytest.approx(
        [each.entailment for each in local], abs=0.03
    )


@pytest.mark.parametrize(
    ("reply", "kind"), [(429, Overloaded), (500, ComeAgainError), ({"data": []}, ComeAgainError)]
)
def test_a_failing_server_is_named(folder, server, reply, kind):
    server.script = lambda body: error(reply, "No.") if isinstance(reply, int) else reply
    with pytest.raises(kind, match="checker_url"):
        served_by(folder, f"{server.url}/classify").read(PAIRS)


def test_the_model_is_named_unless_the_server_knows_it_by_another_name(folder, server):
    checker, usual = served_by(folder, f"{server.url}/classify"), server.script
    checker.read(PAIRS[:1])
    server.script = lambda body: error(404, "No such model") if "model" in body else usual(body)
    assert checker.read(PAIRS[:1]) == checker.read(PAIRS[:1])
    assert [body.get("model") for body in server.bodies] == [folder, folder, None, None]


def test_a_refused_connection_is_tried_again(monkeypatch):
    port = free_port()
    with ExitStack() as running:

        def start_meanwhile(seconds):
            running.enter_context(scripted_backend(port)).script = lambda body: {"data": []}

        monkeypatch.setattr(served_checker, "time", SimpleNamespace(sleep=start_meanwhile))
        assert CheckerServer("m", f"http://127.0.0.1:{port}/classify", None, 30).rows({}) == []


def test_a_guard_checks_through_it_with_its_key(folder, server):
    server.key = "secret"
    options = {"checker_model": folder, "checker_url": f"{server.url}/classify", "checker_key": "secret"}
    options |= {"upstream_key": "secret"}
    with Guard(
        Settings(upstream=server.url, store="off", reprompt="off", evidence_deadline=120, **options)
    ) as guard:
        verdict = guard.check(prompt="When does it open?", answer=PAIRS[0][1], context=PAIRS[0][0])
    assert verdict.evidence.sentences and any("input" in body for body in server.bodies)
