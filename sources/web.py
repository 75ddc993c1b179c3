"""Web search through SearXNG and Brave. Only the engine's own snippets are read: no result is fetched."""

import asyncio
import html
import math
import re
import time
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, ClassVar

import httpx
import msgspec
from msgspec import Struct

from ..engine.errors import ComeAgainError
from ..engine.prompt import Passage
from ..engine.verify.search import RESULTS, SearchQuery, SourceError

BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
LARGEST_REPLY = 2 * 2**20
LONGEST_SNIPPET = 2000
QUERY_WORDS, QUERY_CHARACTERS = 50, 400
"""Brave's limits on a query."""
FOLLOW_UP_BYTES = 40
"""A question of at most this many bytes is probably a follow-up, and is sent with the previous one."""
WORTH_WAITING = 2
LONGEST_REST = 600
"""The longest pause in seconds after a rate limit. Retrying notices a plan that has been topped up."""

_TAG = re.compile(r"</?[a-z][^<>]*>")
_OVER_LIMIT = "is over its rate limit"


def plain_query(query: SearchQuery) -> str:
    """Reduce a query to plain words, so that a prompt cannot use `!bang`, `:language`, `site:` or `NOT`."""
    text = query.question
    if len(text.encode()) <= FOLLOW_UP_BYTES:
        text = " ".join((text, *query.earlier[:1]))
    # Vowel signs are part of a word in Thai and Hindi, though not to `\w`.
    kept = "".join(each if unicodedata.category(each)[0] in "LMN" or each in ".,'" else " " for each in text)
    words = filter(None, (word.strip(".,'") for word in kept.lower().split()))
    return " ".join(islice(words, QUERY_WORDS))[:QUERY_CHARACTERS]


class _Result(Struct):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    description: str | None = None
    extra_snippets: list[str] | None = None

    @property
    def passage(self) -> Passage:
        parts = filter(None, (self.title, self.content, self.description, *(self.extra_snippets or ())))
        text = html.unescape(_TAG.sub("", "\n".join(parts)[:LONGEST_SNIPPET]))
        return Passage(text.strip(), self.url or "web search", "web")


class WebSearch(ABC):
    """A search engine as a source of evidence. Subclasses build the query and parse the results."""

    name: str
    hints: ClassVar[Mapping[int, str]]

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url, self._resting_until = httpx.URL(url), 0.0
        try:
            # The search has its own deadline. No redirect is followed: it would carry the key elsewhere.
            self._client = httpx.AsyncClient(headers={"User-Agent": "comeagain", **headers}, timeout=None)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise ComeAgainError(f"Check the key and the proxy variables for {self.name}: {error}") from None

    async def search(self, query: SearchQuery, seconds: float) -> list[Passage]:
        if not (words := plain_query(query)):
            return []
        try:
            results = self._results(await self._get(self._url.copy_merge_params(self._parameters(words))))
        except httpx.HTTPError as error:
            # The error's own text may quote a header, and so the key.
            raise SourceError(f"could not be reached ({type(error).__name__})") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise SourceError("did not answer in its JSON format") from None
        passages = (result.passage for result in results)
        return list(islice((passage for passage in passages if passage.text), RESULTS))

    async def aclose(self) -> None:
        await self._client.aclose()

    @abstractmethod
    def _parameters(self, words: str) -> dict[str, str]: ...

    @abstractmethod
    def _results(self, body: bytes) -> Iterable[_Result]: ...

    async def _get(self, url: httpx.URL) -> bytes:
        """Fetch `url`. A short rate limit is waited out once; during a longer one, fail without a request."""
        for _ in range(2):
            if (rest := self._resting_until - time.monotonic()) > WORTH_WAITING:
                break
            await asyncio.sleep(max(rest, 0))
            # All users share this client, so drop cookies that could link their searches.
            self._client.cookies.clear()
            async with self._client.stream("GET", url) as response:
                if response.status_code != 429:
                    return await self._read(response)
                self._resting_until = time.monotonic() + _seconds_to_rest(response.headers)
        raise SourceError(_OVER_LIMIT + self.hints.get(429, ""))

    async def _read(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise SourceError(f"answered {response.status_code}{self.hints.get(response.status_code, '')}")
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > LARGEST_REPLY:
                raise SourceError(f"sent more than {LARGEST_REPLY >> 20} MB")
        return bytes(body)


def _seconds_to_rest(headers: Mapping[str, str]) -> float:
    """Return how long to wait after a 429, from `Retry-After` and Brave's rate-limit headers.

    Brave lists several windows, such as a second and a month. An unlimited one shows 0 of 0 remaining.
    """
    waits = [1.0]
    limits, remaining, resets = (
        headers.get(f"X-RateLimit-{part}", "").replace(" ", "").split(",")
        for part in ("Limit", "Remaining", "Reset")
    )
    spent = [
        reset
        for window, (left, reset) in enumerate(zip(remaining, resets, strict=False))
        if left == "0" and limits[window : window + 1] != ["0"]
    ]
    for reset in (headers.get("Retry-After", ""), *spent):
        with suppress(ValueError):
            waits.append(float(reset))
    return min(max(filter(math.isfinite, waits)), LONGEST_REST)


class _Infobox(Struct):
    id: str | None = None
    infobox: str | None = None
    content: str | None = None


class _SearxngReply(Struct):
    results: list[_Result]
    infoboxes: list[_Infobox] = []
    unresponsive_engines: list[Any] = []


class Searxng(WebSearch):
    name = "SearXNG"
    hints: ClassVar = {
        403: ": add json to search.formats in its settings.yml",
        429: ": add this host to pass_ip in its limiter.toml, or it gets four searches an hour",
    }

    def __init__(self, url: str) -> None:
        address = httpx.URL(url)
        path = address.path.rstrip("/").removesuffix("/search") + "/search"
        # SearXNG's bot limiter refuses a client that does not accept HTML, or that names no language.
        headers = {"Accept": "application/json, text/html;q=0.1", "Accept-Language": "*"}
        super().__init__(str(address.copy_with(path=path)), headers)

    def _parameters(self, words: str) -> dict[str, str]:
        return {"q": words, "format": "json"}

    def _results(self, body: bytes) -> Iterable[_Result]:
        reply = msgspec.json.decode(body, type=_SearxngReply)
        boxes = [_Result(box.id, box.infobox, box.content) for box in reply.infoboxes if box.content]
        if reply.unresponsive_engines and not (boxes or reply.results):
            raise SourceError("got no answer from its engines")
        return (*boxes, *reply.results)


class _BraveResults(Struct):
    results: list[_Result] = []


class _BraveReply(Struct):
    web: _BraveResults | None = None


class Brave(WebSearch):
    name = "Brave Search"
    hints: ClassVar = {
        401: ": check the key",
        402: ": the plan is used up",
        403: ": check the key and its plan",
        422: ": check the key",
    }

    def __init__(self, key: str, url: str = BRAVE_URL) -> None:
        super().__init__(url, {"Accept": "application/json", "X-Subscription-Token": key})

    def _parameters(self, words: str) -> dict[str, str]:
        return {
            "q": words,
            "count": str(RESULTS),
            "result_filter": "web",
            "text_decorations": "false",
            "extra_snippets": "true",
        }

    def _results(self, body: bytes) -> Iterable[_Result]:
        web = msgspec.json.decode(body, type=_BraveReply).web
        return web.results if web else ()
