"""The real child process, with a real model, through the official client."""

import contextlib

import httpx
import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.models.embedded.sequence import StopFilter
from comeagain.runtime.settings import Settings
from support.embedded import embedded_backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "any-name", "messages": QUESTION, "temperature": 0, "max_tokens": 7}
VLLM_EXTRAS = {"priority": 10, "cache_salt": "team"}


@pytest.fixture(scope="module")
def backend():
    with embedded_backend(Settings(model=MODEL)) as backend:
        yield backend


@pytest.fixture
def client(backend):
    with openai.OpenAI(base_url=f"{backend.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_an_answer_lists_the_sampled_token_first_among_its_alternatives(client):
    reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, extra_body=VLLM_EXTRAS)
    [choice] = reply.choices
    entries = choice.logprobs.content
    assert (reply.model, choice.message.content) == (MODEL, "The capital of France is Paris.")
    assert "".join(entry.token for entry in entries) == choice.message.content
    assert all(len(one.top_logprobs) == 3 and one.top_logprobs[0].token == one.token for one in entries)
    assert reply.usage.completion_tokens == len(entries)


def test_a_stream_holds_back_a_stop_string_and_ends_with_usage(client):
    options = {"stream": True, "stream_options": {"include_usage": True}, "stop": "is Par"}
    *chunks, last = client.chat.completions.create(**ASK, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France "
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_seed_repeats_choices_that_differ_from_each_other(client):
    options = {
        "model": MODEL,
        "prompt": "Once upon",
        "n": 3,
        "seed": 1,
        "temperature": 1,
        "max_tokens": 6,
        "logprobs": 1,
    }
    first, second = ([one.text for one in client.completions.create(**options).choices] for _ in range(2))
    assert first == second
    assert len(set(first)) > 1


def test_a_given_answer_is_scored_and_a_split_character_is_spelled_once(backend):
    messages = [*QUESTION, {"role": "assistant", "content": "It is 語 Lyon."}]
    forcing = {"continue_final_message": True, "add_generation_prompt": False, "prompt_logprobs": 1}
    body = ASK | forcing | {"messages": messages, "max_tokens": 1}
    reply = httpx.post(f"{backend.url}/v1/chat/completions", json=body, timeout=60).json()
    first, *rest = reply["prompt_logprobs"]
    own = [next(iter(position.values())) for position in rest]
    assert (first, len(rest) + 1) == (None, reply["usage"]["prompt_tokens"])
    assert "".join(token["decoded_token"] for token in own).endswith("assistant\nIt is 語 Lyon.")
    assert own[-2]["rank"] > 1


def test_the_responses_api_streams_and_answers_whole(client):
    ask = {"model": MODEL, "input": QUESTION[0]["content"], "temperature": 0, "max_output_tokens": 7}
    with client.responses.stream(**ask, include=["message.output_text.logprobs"], top_logprobs=2) as stream:
        streamed = stream.get_final_response()
    assert (
        streamed.output_text
        == client.responses.create(**ask).output_text
        == "The capital of France is Paris."
    )
    assert len(streamed.output[0].content[0].logprobs) == 7


def test_tokenize_and_the_model_list_give_the_context_window(backend, client):
    reply = httpx.post(f"{backend.url}/tokenize", content=rb'{"prompt": "the ships \ud83d"}').json()
    [card] = client.models.list().data
    assert (reply["count"], reply["max_model_len"], card.id, card.max_model_len) == (3, 8192, MODEL, 8192)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "tool calls"),
        ({"response_format": {"type": "json_object"}}, "structured output"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "word " * 100_000}]}, "far longer"),
        ({"messages": []}, "at least one message"),
        ({"max_tokens": 9000}, "maximum context length is 8192"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"temperature": "hot"}, "temperature"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, change, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**ASK | change)


def test_generation_stops_when_the_client_leaves(backend):
    body = ASK | {"max_tokens": 8000, "ignore_eos": True}
    for stream in (False, True):
        url, asked = f"{backend.url}/v1/chat/completions", body | {"stream": stream}
        with (
            contextlib.suppress(httpx.ReadTimeout),
            httpx.stream("POST", url, json=asked, timeout=0.5) as reply,
        ):
            next(reply.iter_lines())
    process = psutil.Process(backend.pid)
    assert any(process.cpu_percent(0.3) < 4 for _ in range(50))


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.text("ab", min_size=1, max_size=4))
def test_released_text_ends_just_before_the_stop_string_however_it_is_cut(pieces, stop):
    stops, released = StopFilter((stop,)), ""
    for count, piece in enumerate(pieces, start=1):
        released += "" if stops.hit else stops.release(piece, last=count == len(pieces))
    assert released == "".join(pieces).partition(stop)[0]
