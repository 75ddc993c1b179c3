"""The heaviest requests that are allowed, many at once, under the Kubernetes manifest's limit on memory."""

import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event

import pytest
from aiohttp import web

from support.backend import chat
from support.exchanges import PATHS, SURE, ask, request_body
from support.proxy import serve_process

pytestmark = pytest.mark.server
MIB = 2**20


def with_image(size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    return request_body(messages=[{"role": "user", "content": [image]}])


LOADS = {
    "images": lambda: (12, with_image(30 * MIB)),
    "wide text": lambda: (12, request_body(document="A" * 30 * MIB + "🙂")),
    "empty lists": lambda: (60, request_body(lists=[[]] * 390_000)),
    "long answers": lambda: (6, request_body(logprobs=True, top_logprobs=20)),
}


def long_answer():
    """32,000 tokens, each with 20 alternatives."""
    reply = chat({"logprobs": True, "top_logprobs": 5}, f"{SURE} " * 4000)
    for entry in reply["choices"][0]["logprobs"]["content"]:
        entry["top_logprobs"] = [
            each | {"bytes": [*each["token"].encode()]} for each in entry["top_logprobs"]
        ] * 4
    return json.dumps(reply).encode()


@pytest.mark.parametrize("load", LOADS)
def test_the_proxy_stays_up_and_bystanders_are_served(backend, load):
    (clients, body), let_go = LOADS[load](), Event()
    data, answer = json.dumps(body).encode(), long_answer() if load == "long answers" else None

    def script(given):
        backend.bodies.clear()
        if given.get("user") == "bystander":
            return chat(given, SURE)
        return (
            web.Response(body=answer, content_type="application/json")
            if answer
            else (let_go, chat(given, SURE))
        )

    backend.script = script
    with serve_process("--upstream", backend.url) as proxy, ThreadPoolExecutor(clients) as pool:
        resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (1024 * MIB,) * 2)
        replies = [pool.submit(proxy.post, PATHS["chat"], content=data) for _ in range(clients)]
        next(as_completed(replies))
        assert ask(proxy, user="bystander").text == SURE
        let_go.set()
        statuses = [reply.result().status_code for reply in replies]
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{proxy.process.pid}/status").read_text())[1])
    print(f"{load}: {statuses.count(200)} of {clients} answered, peak {peak // 1000} MB")
    assert set(statuses) == {200, 429} and peak < 800_000
