"""The Kubernetes topology as plain processes on loopback: two replicas, Redis, Prometheus and vLLM."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from support.proxy import payloads, serve_process, wait_until
from support.servers import prometheus, redis_server

CLIENTS = 8
MOST_REQUESTS_EACH = 200


class Load:
    """Clients behind a balancer, which like a Service sends nothing new to a replica that is stopping."""

    def __init__(self, replicas):
        self.in_rotation = list(replicas)
        self.model = replicas[0].get("/v1/models").json()["data"][0]["id"]
        self.accepted = []
        self.answered = []
        self.sent = []
        self._years = count(1800)
        self.over = threading.Event()

    def client(self, number):
        for turn in range(MOST_REQUESTS_EACH):
            if not self.over.is_set():
                rotation = self.in_rotation
                self._ask(rotation[(number + turn) % len(rotation)], length=4 + number)

    def _ask(self, replica, length):
        self.sent.append(replica)
        messages = [{"role": "user", "content": f"What happened in the year {next(self._years)}?"}]
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": length,
            "temperature": 0,
            "stream": True,
        }
        with replica.stream("POST", "/v1/chat/completions", json=body) as reply:
            self.accepted.append(replica)
            text = reply.read().decode()
        assert text.endswith("data: [DONE]\n\n"), text
        self.answered.append((replica, payloads(text)[-1]))

    def open_on(self, replica):
        return self.accepted.count(replica) - sum(served is replica for served, _ in self.answered)


@pytest.mark.server
def test_stopping_a_replica_under_load_loses_no_request_and_no_verdict(vllm_url, tmp_path):
    flags = ["--upstream", vllm_url, "--reprompt", "off", "--drain-seconds", 120]
    with (
        redis_server(tmp_path) as store,
        serve_process(*flags, "--store", store) as staying,
        serve_process(*flags, "--store", store) as leaving,
        prometheus(tmp_path, comeagain=[staying.url, leaving.url], vllm=[vllm_url]) as query,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        wait_until(lambda: query("sum(up)") == [3])
        load = Load([staying, leaving])
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            wait_until(lambda: len(load.answered) >= 2 * CLIENTS and load.open_on(leaving) >= 3, 300)
            load.in_rotation, interrupted = [staying], load.open_on(leaving)
            wait_until(lambda: load.sent.count(leaving) == load.accepted.count(leaving))
            leaving.process.terminate()
            leaving.process.wait(130)
        finally:
            load.over.set()
        for client in clients:
            client.result()

        assert len(load.answered) == len(load.sent)
        for _, last in load.answered:
            stored = staying.get(f"/v1/hallucination/{last['id']}").json()["hallucination"]
            assert stored["score"] == last["hallucination"]["score"]
        served = load.accepted.count(staying)
        wait_until(lambda: query("sum(comeagain_verdicts_total)") == [served] and query("sum(up)") == [2])
        print(f"{len(load.answered)} streams answered and stored, {interrupted} of them during the drain.")
