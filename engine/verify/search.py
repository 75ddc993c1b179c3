"""Looks for evidence: turns a conversation into a query, and asks every trusted source at once."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from ..errors import ComeAgainError
from ..prompt import Passage, Prompt
from ..stages import Job, Turn
from ..text import encodable

RESULTS = 8
"""The most passages that each source returns."""
CANDIDATES = 40
"""An index picks its results from this many matches by words, and as many by meaning."""
QUERY_CHARACTERS = 600
EARLIER_WEIGHTS = (0.3, 0.15)
"""The weights of the user's earlier messages in a query, the latest first."""
REPLY_WEIGHT = 0.3
"""The weight of the assistant's last reply in a query, where the question has 1.

It is enough to give a follow-up its subject, and too little to drown out a new subject.
"""

log = logging.getLogger("comeagain")


class SearchQuery(Struct, frozen=True):
    """A search query, as plain text without operators.

    It includes earlier messages, which give a follow-up such as "and for Pro?" its subject.
    """

    question: str
    earlier: tuple[str, ...] = ()
    """The user's earlier messages, the latest first."""
    reply: str = ""
    """What the assistant last said. It may quote the operator's documents, so it never goes to the web."""

    @classmethod
    def of(cls, prompt: Prompt) -> "SearchQuery":
        asked: list[str] = []
        reply = ""
        for message in reversed(prompt.messages):
            if message.role == "user" and message.text.strip():
                asked.append(_ends(message.text))
                if len(asked) > len(EARLIER_WEIGHTS):
                    break
            elif message.role == "assistant" and len(asked) == 1:
                reply = reply or _ends(message.text)
        return cls(asked[0], tuple(asked[1:]), reply) if asked else cls("")

    @property
    def parts(self) -> list[tuple[str, float]]:
        """Each text, with its weight."""
        parts = (
            (self.question, 1.0),
            *zip(self.earlier, EARLIER_WEIGHTS, strict=False),
            (self.reply, REPLY_WEIGHT),
        )
        return [(text, weight) for text, weight in parts if text]


class Nearest(Job[dict[str, float]], frozen=True):
    """A job that finds the passages of an index that are nearest in meaning, as keys with their cosines."""

    index: str
    query: SearchQuery


def _ends(text: str) -> str:
    """Cut a long message down to its start and its end, which is where the question usually stands."""
    if len(text) > QUERY_CHARACTERS:
        text = f"{text[: QUERY_CHARACTERS // 2]} {text[-QUERY_CHARACTERS // 2 :]}"
    return " ".join(encodable(text).split())


class Found(NamedTuple):
    """The result of a search over all sources."""

    passages: list[Passage]
    """The passages, each source's best first. Any query finds something, so they may be irrelevant."""
    failures: list[str]
    """A sentence for each source that failed. Clients see it."""


class SourceError(ComeAgainError):
    """A source failed.

    Clients see the message after the source's name, as in "SearXNG did not answer in time". So it must hold
    no address, key or query.
    """

    def __init__(self, problem: str, found: Sequence[Passage] = ()) -> None:
        super().__init__(problem)
        self.found = list(found)
        """The passages that the source still found, if only a part of it failed."""


class Source(Protocol):
    """A place to search for evidence: the document index or a web search engine."""

    @property
    def name(self) -> str: ...

    async def search(self, query: SearchQuery, seconds: float) -> list[Passage]:
        """Up to `RESULTS` passages, best first, with their origin. Raises `SourceError`."""
        ...

    async def aclose(self) -> None: ...


class Search:
    """Searches the sources that a request trusts."""

    def __init__(self, web: Sequence[Source] = (), index: Callable[[str], Source] | None = None) -> None:
        """`index` gives the source for a policy's folder."""
        self._web, self._index = web, index
        self._running: set[asyncio.Task[Found]] = set()

    def open(self) -> "SearchSession":
        return SearchSession(self)

    def sources_for(self, turn: Turn, web: bool) -> list[Source]:
        """The sources that a request trusts. Without `web`, only its index."""
        trusted, folder = turn.grounding.trusted, turn.grounding.index
        own = [self._index(folder)] if self._index and folder and "index" in trusted else []
        return [*own, *(self._web if web and "web" in trusted else ())]

    def start(self, sources: Sequence[Source], query: SearchQuery, seconds: float) -> asyncio.Task[Found]:
        task = asyncio.create_task(_ask_all(sources if query.question else (), query, seconds))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        for source in self._web:
            await source.aclose()


class SearchSession:
    """The searches of one request, each of which runs once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._started: dict[tuple[object, ...], asyncio.Task[Found]] = {}

    async def __call__(self, turn: Turn, seconds: float, claim: str | None = None) -> Found:
        """Search for the conversation's question or, in the index alone, for one claim."""
        sources = self._search.sources_for(turn, web=claim is None)
        if not sources:
            return Found([], [])
        query = SearchQuery.of(turn.prompt) if claim is None else SearchQuery(_ends(claim))
        key = query, turn.grounding.index, *(source.name for source in sources)
        if key not in self._started:
            self._started[key] = self._search.start(sources, query, seconds)
        # A request's answers share the search, so cancelling one waiter must not cancel the task.
        return await asyncio.shield(self._started[key])


async def _ask_all(sources: Sequence[Source], query: SearchQuery, seconds: float) -> Found:
    results = await asyncio.gather(*(_ask(source, query, seconds) for source in sources))
    passages = dict.fromkeys(passage for result in results for passage in result.passages)
    return Found(list(passages), [failure for result in results for failure in result.failures])


async def _ask(source: Source, query: SearchQuery, seconds: float) -> Found:
    try:
        return Found(await asyncio.wait_for(source.search(query, seconds), seconds), [])
    except TimeoutError:
        error = SourceError("did not answer in time")
    except SourceError as raised:
        error = raised
    failure = f"{source.name} {error}."
    log.warning("%s %s", failure, error.__cause__ or "")
    return Found(error.found, [failure])
