"""Come Again from Python."""

import asyncio

import psutil
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from comeagain import ComeAgainError, Guard, Settings, create_app
from comeagain.proxy import score
from support.backend import chat, scripted_backend
from support.exchanges import GUESS, QUESTION, SURE, ask, request_body, stored
from support.proxy import Proxy, hosting

WRONG = "The capital of France is Lyon."


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def guard(backend, models, tmp_path_factory):
    file = tmp_path_factory.mktemp("guard") / "comeagain.toml"
    file.write_text(
        f'upstream = "{backend.url}"\nmodel_service = "{models}"\nevidence_deadline = 300\nexpose = "none"'
    )
    with Guard.from_file(file) as guard:
        yield guard


def exchange(text, **options):
    request = request_body(logprobs=True, top_logprobs=5, **options)
    return request, chat(request, text)


def test_check_gives_the_whole_verdict_as_attributes(guard):
    verdict = guard.check(QUESTION, WRONG, context=[{"text": SURE, "source": "atlas"}])
    assert (verdict.flagged, verdict.evidence.sentences[0].source) == (True, "atlas")
    assert guard.check([{"role": "user", "content": QUESTION}], SURE, context=SURE).flagged is False


def test_score_runs_every_stage_and_leaves_its_arguments_alone(guard):
    request, response = exchange(WRONG, comeagain={"context": SURE})
    assert guard.score(request, response).flagged is True
    assert "comeagain" in request and response["choices"][0]["logprobs"]
    assert guard.score(*exchange(WRONG)).flagged is False


@pytest.mark.xdist_group("models")
def test_the_plain_score_function_reads_a_context_too():
    """It has a model process of its own, which the other callers of `score` in its group share."""
    assert score(*exchange(GUESS))["flagged"] is True
    verdict = score(*exchange(WRONG, comeagain={"context": SURE}))
    assert verdict["evidence"] and verdict["flagged"] is not False


def test_the_async_forms_work_from_any_loop(guard, backend):
    async def own():
        async with Guard(Settings(upstream=backend.url)) as inner:
            with pytest.raises(ComeAgainError, match="await"):
                inner.score(*exchange(GUESS))
            return await inner.ascore(*exchange(GUESS))

    assert asyncio.run(own()).flagged is True
    assert [asyncio.run(guard.acheck(QUESTION, WRONG, context=SURE)).flagged for _ in range(2)] == [
        True,
        True,
    ]


def test_bad_arguments_are_named(guard):
    with pytest.raises(ComeAgainError, match="answer"):
        guard.check(QUESTION, None)
    with pytest.raises(ComeAgainError, match="none of messages"):
        guard.score({}, {})


def test_the_app_mounts_under_a_prefix(backend):
    app = create_app(Settings(upstream=backend.url, store=":memory:", access_log=False))
    with (
        hosting(Starlette(routes=[Mount("/guard", app)], lifespan=app.running)) as host,
        Proxy(f"{host.url}/guard") as proxy,
    ):
        assert stored(proxy, ask(proxy, stream=True).id).json()["hallucination"]["flagged"] is False
        assert all(proxy.get(path).is_success for path in ("/", "/healthz", "/metrics", "/v1/models"))
        assert "/v1/hallucination/recent" in proxy.get("/openapi.json").json()["paths"]


def test_a_new_threshold_costs_no_thread_or_descriptor():
    score(*exchange(GUESS))
    process = psutil.Process()
    threads, descriptors = process.num_threads(), process.num_fds()
    assert [score(*exchange(GUESS), threshold=n / 20)["threshold"] for n in range(20)][-1] == 0.95
    assert process.num_threads() <= threads and process.num_fds() <= descriptors
