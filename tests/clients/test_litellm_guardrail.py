"""Real LiteLLM, with the proxy as its guardrail, configured as docs/gateways.md says."""

import os
import subprocess

import pytest
import yaml

from comeagain import Settings
from comeagain.engine.policy import NOTICE, REPLACEMENT
from support.backend import MODEL, answering, chat, plain, scripted_backend
from support.exchanges import GUESS, PATHS, QUESTION, SURE, bearer, request_body, stored, whole_and_streamed
from support.gateway import or_forced, tool_call
from support.manual import snippet
from support.proxy import Proxy, free_port, serving
from support.servers import listening

pytestmark = pytest.mark.server

KEY = "sk-" + "0123456789abcdef" * 4
KEYS = {
    "flag": {"key": "flag"},
    "warn": {"key": "warn", "action": "warn"},
    "block": {"key": "block", "action": "block"},
    "shadow": {"key": "shadow", "action": "block", "shadow": True},
}


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def proxy(backend):
    given = {"store_text": True, "evidence": "off", "keys": KEYS}
    with serving(Settings(upstream=backend.url, store=":memory:", **given)) as proxy:
        yield proxy


def guardrail(proxy, key):
    """The manual's, for one key. A request picks it by name."""
    [entry] = yaml.safe_load(snippet("gateways.md", "Guard a LiteLLM gateway", "yaml"))["guardrails"]
    own = {"api_base": proxy.url, "api_key": key, "default_on": False}
    if key != "block":
        own["streaming_buffer_until_moderated"] = False
    return {"guardrail_name": key, "litellm_params": entry["litellm_params"] | own}


@pytest.fixture(scope="module")
def gateway(backend, proxy, tmp_path_factory):
    command = os.environ.get("TEST_LITELLM") or pytest.fail("Set TEST_LITELLM, or run .ci/run.")
    served = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{backend.url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "alias", "litellm_params": served}],
        "guardrails": [guardrail(proxy, key) for key in KEYS],
    }
    path, port = tmp_path_factory.mktemp("litellm") / "litellm.yaml", free_port()
    path.write_text(yaml.safe_dump(config))
    flags = ["--config", path, "--host", "127.0.0.1", "--port", port]
    variables = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY}
    with (
        listening([command, *flags], port, env=variables, stdout=subprocess.DEVNULL),
        Proxy(f"http://127.0.0.1:{port}") as client,
    ):
        yield client


def send(gateway, proxy, key, api="chat", stream=False):
    """LiteLLM's reply, and the proxy's record of it."""
    body = request_body(api, stream, model="alias", guardrails=[key])
    reply = gateway.post(PATHS[api], json=body, headers=bearer(KEY))
    return reply, stored(proxy, f"litellm-{reply.headers['x-litellm-call-id']}", bearer(key)).json()


ROUTES = [(api, stream) for api in PATHS for stream in (False, True) if api != "completions"]


@pytest.mark.parametrize(("api", "stream"), ROUTES)
def test_block_withholds_a_guess_and_passes_the_rest(gateway, proxy, backend, api, stream):
    backend.script = or_forced(answering(SURE))
    reply, record = send(gateway, proxy, "block", api, stream)
    assert reply.is_success and "Paris" in reply.text, reply.text
    assert (record["prompt"], record["answer"]) == (QUESTION, SURE)
    assert record["model"] == ("alias" if (api, stream) == ("messages", True) else MODEL)
    assert record["hallucination"]["flagged"] is False

    backend.script = or_forced(answering(GUESS))
    reply, record = send(gateway, proxy, "block", api, stream)
    assert REPLACEMENT in reply.text and "Zorblat" not in reply.text, reply.text
    assert record["hallucination"]["flagged"] is True
    assert stream or reply.status_code == 400


@whole_and_streamed
@pytest.mark.parametrize("api", PATHS)
def test_block_takes_no_legacy_completion(gateway, backend, api, stream):
    backend.reset()
    backend.script = or_forced(answering(SURE))
    body = request_body(api, stream, model="alias", guardrails=["block"])
    reply = gateway.post(PATHS[api], json=body, headers=bearer(KEY))
    if api == "completions":
        assert (reply.status_code, backend.bodies) == (400, []) and "Use /v1/chat/completions" in reply.text
    else:
        assert reply.is_success and "Paris" in reply.text, reply.text


@whole_and_streamed
def test_block_withholds_a_tool_call(gateway, proxy, backend, stream):
    calls = [tool_call("Zorblat Quenya") | {"index": 0}]
    backend.script = or_forced(lambda body: chat(body, "", tool_calls=calls))
    reply, record = send(gateway, proxy, "block", stream=stream)
    assert REPLACEMENT in reply.text and "Zorblat" not in reply.text, reply.text
    assert record["hallucination"]["flagged"] is True


@whole_and_streamed
@pytest.mark.parametrize(("key", "would"), [("flag", None), ("shadow", "block")])
def test_flag_and_shadow_deliver_the_answer_and_record_it_once(gateway, proxy, backend, key, would, stream):
    backend.script = or_forced(answering(GUESS))
    before = proxy.metric("verdicts_total", team=key)
    reply, record = send(gateway, proxy, key, stream=stream)
    assert reply.is_success and "Zorblat" in reply.text
    assert (record["answer"], record["hallucination"]["flagged"]) == (plain(GUESS), True)
    assert record["hallucination"]["would"] == would
    assert proxy.metric("verdicts_total", team=key) == before + 1


def test_warn_appends_the_notice(gateway, proxy, backend):
    backend.script = or_forced(answering(GUESS))
    reply, _ = send(gateway, proxy, "warn")
    assert reply.json()["choices"][0]["message"]["content"] == plain(GUESS) + NOTICE
