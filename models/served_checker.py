"""A `checker_model` whose weights run on vLLM or Text Embeddings Inference. Only its tokenizer loads here."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
import transformers

from ..engine.entailment import Pair, PairScores, inference_of
from ..engine.errors import ComeAgainError, Overloaded
from .entailment import LONGEST
from .loading import load_pretrained, load_tokenizer

RECONNECT_DELAYS = (0.05, 0.25, 1.0)
"""Seconds between retries of a refused connection, as when a pod is replaced. Nothing was sent yet."""


class CheckerServer:
    """An HTTP client for the route at `checker_url`. Several threads may call it at once."""

    def __init__(self, name: str, url: str, key: str | None, seconds: float) -> None:
        self.name = name
        self.route = urlsplit(url).path.rpartition("/")[2]
        self._names_model = self.route != "predict"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        # A new connection for each call spreads the calls over a service's pods.
        self._send = partial(
            httpx.post, url, headers=headers, timeout=seconds, verify=httpx.create_ssl_context()
        )

    def token_shares(self, sequences: Sequence[list[int]]) -> list[list[float]]:
        """Return each token's probability of the second class, from a token classifier on vLLM's /pooling."""
        with explained():
            rows = self.rows({"input": sequences, "task": "token_classify", "use_activation": True})
            shares = [[float(second) for _, second in row["data"]] for row in rows]
            is_whole = list(map(len, shares)) == list(map(len, sequences))
            if not (is_whole and all(0 <= share <= 1 for row in shares for share in row)):
                raise ValueError
            return shares

    def rows(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Post to vLLM, and return its results in the order of the inputs."""
        return sorted(self.post(body)["data"], key=lambda row: row["index"])

    def post(self, body: dict[str, Any]) -> Any:
        """Post a request and return the JSON reply.

        The model's name is included because a router needs it. After a 404 the request is repeated without
        the name, in case the server knows the model by another.
        """
        names_model = self._names_model
        reply = self._reconnecting(body | {"model": self.name} if names_model else body)
        if reply.status_code == 404 and names_model:
            reply = self._reconnecting(body)
            self._names_model = not reply.is_success
        if not reply.is_success:
            kind = Overloaded if reply.status_code == 429 else ComeAgainError
            raise kind(f"The server at checker_url answered with status {reply.status_code}.")
        return reply.json()

    def _reconnecting(self, body: dict[str, Any]) -> httpx.Response:
        for delay in RECONNECT_DELAYS:
            try:
                return self._send(json=body)
            except httpx.ConnectError:
                time.sleep(delay)
        return self._send(json=body)


class ServedChecker:
    """A sequence classifier on a remote server: vLLM's /classify, or Text Embeddings Inference's /predict."""

    def __init__(self, server: CheckerServer) -> None:
        config = load_pretrained(transformers.AutoConfig, server.name)
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        inference_of(dict.fromkeys(self._labels, 0))
        self._server = server
        self._tokenizer, self._turn = load_tokenizer(server.name), threading.Lock()
        if server.route == "pooling":
            raise ComeAgainError(f"{server.name} is no token classifier. End checker_url in /classify.")
        if server.route != "predict" and any(self._tokenizer("a", "b").get("token_type_ids", ())):
            raise ComeAgainError(
                f"{server.name} tells a document from a claim by segment ids, which vLLM's /classify does "
                "not take. Serve it with Text Embeddings Inference, or leave checker_url unset."
            )

    def read(self, pairs: Sequence[Pair]) -> list[PairScores]:
        with explained():
            rows = self._predict(pairs) if self._server.route == "predict" else self._classify(pairs)
            return [PairScores(*inference_of(row)) for _, row in zip(pairs, rows, strict=True)]

    def _predict(self, pairs: Sequence[Pair]) -> list[dict[str, float]]:
        rows = self._server.post({"inputs": pairs, "truncate": True})
        found = ({each["label"]: each["score"] for each in row} for row in rows)
        # Restore the model's label order, which gives unnamed labels their meaning. The server sorts by
        # score.
        return [{label: row[label] for label in self._labels} for row in found]

    def _classify(self, pairs: Sequence[Pair]) -> list[dict[str, float]]:
        """Classify on vLLM, which takes single sequences, so each pair is joined and tokenized here."""
        with self._turn:
            tokens = self._tokenizer(list(pairs), truncation=True, max_length=LONGEST)["input_ids"]
        rows = self._server.rows({"input": tokens})
        return [dict(zip(self._labels, row["probs"], strict=True)) for row in rows]


@contextmanager
def explained() -> Iterator[None]:
    """Turns a failed call, or a reply of another shape, into an error that names the server."""
    try:
        yield
    except httpx.ReadTimeout:
        raise Overloaded("The server at checker_url did not answer in time.") from None
    except httpx.HTTPError as error:
        raise ComeAgainError(f"The server at checker_url failed: {type(error).__name__}.") from None
    except (ValueError, LookupError, TypeError):
        raise ComeAgainError("The server at checker_url does not answer as checker_model would.") from None
