"""Answers with their token probabilities, saved as JSON Lines so that no question is asked twice."""

import asyncio
import gzip
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..engine.answer import Alternative, Answer, Token
from ..engine.detect import categorise
from ..engine.draft import Draft
from ..engine.errors import ComeAgainError
from ..engine.findings import Findings
from ..engine.grading import answers_question
from ..engine.prompt import Prompt
from ..engine.reprompt.pause_token import without_pauses
from ..engine.stages import Model
from ..engine.text import words
from ..engine.verdict import Category
from ..runtime.dialects.messages import read_message

FORMAT = 1
# JSON has no -inf, and this is what vLLM and OpenAI write in its place.
_IMPOSSIBLE = -9999.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class Question(Struct, kw_only=True):
    """A request to send to a model, with its gold answers or its label if known."""

    id: str = ""
    messages: list[dict[str, Any]]
    """The conversation, as in a chat request."""
    temperature: float = 0.0
    max_tokens: int = 48
    gold: list[str] | None = None
    """Accepted answers. An empty list means that no answer is right."""
    wrong: bool | None = None

    def __post_init__(self) -> None:
        for message in self.messages:
            has_content = isinstance(message.get("content"), str | list) or message.get("tool_calls")
            if not (isinstance(message.get("role"), str) and has_content):
                raise ValueError("Each message needs a `role` and a `content`")

    @property
    def prompt(self) -> Prompt:
        return Prompt(tuple(map(read_message, self.messages)), temperature=self.temperature)

    @property
    def asked(self) -> str:
        """The question without the passage that goes before it."""
        return self.prompt.question.strip().rpartition("\n\n")[2]

    @property
    def category(self) -> Category:
        """The category of the first gold answer, such as person or number."""
        gold = next(iter(self.gold or ()), "")
        return categorise(gold, 0, len(gold), set(words(self.asked)))

    def is_right(self, answer: str) -> bool:
        return answers_question(without_pauses(answer), self.gold or (), self.asked)


class Recording(Question, kw_only=True):
    """A question with a model's answer and token logprobs: one line of a recordings file."""

    format: int = FORMAT
    model: str = ""
    text: str
    reasoning: str = ""
    finish_reason: str = "stop"
    tokens: list[str]
    """Every token that the model generated: any reasoning, the text, and the end token."""
    logprobs: list[float]
    top_logprobs: list[list[float]] = []
    top_tokens: list[list[str]] = []
    """Optional, since detectors need only the alternatives' logprobs."""
    findings: Findings | None = None
    """The findings of the whole pipeline, if it ran. It may have used them to select this answer."""
    pipeline: str = ""
    """A digest of that pipeline's settings and detector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != FORMAT:
            raise ValueError(f"Its format is {self.format}, and this version reads format {FORMAT}")
        if len(self.tokens) != len(self.logprobs) or len(self.top_logprobs) not in (0, len(self.tokens)):
            raise ValueError("`tokens`, `logprobs` and `top_logprobs` differ in length")

    @classmethod
    def of(cls, question: Question, model: str, answer: Answer) -> Self:
        tokens = _written(answer)
        return cls(
            **{field: getattr(question, field) for field in Question.__struct_fields__},
            model=model,
            text=answer.text,
            reasoning=answer.reasoning.text if answer.reasoning else "",
            finish_reason="length" if answer.truncated else "stop",
            tokens=[token.text for token in tokens],
            logprobs=[max(_IMPOSSIBLE, token.logprob) for token in tokens],
            top_logprobs=[[max(_IMPOSSIBLE, a.logprob) for a in token.alternatives] for token in tokens],
            top_tokens=[[a.text for a in token.alternatives] for token in tokens],
        )

    @property
    def draft(self) -> Draft:
        """The answer as a `Draft`, the form in which a backend returns it."""
        tokens = [Token(text, self.logprobs[i], self._alternatives(i)) for i, text in enumerate(self.tokens)]
        draft = Draft(tokens=tokens, truncated=self.finish_reason == "length", model=self.model)
        draft.add_text(self.text)
        draft.reasoning += filter(None, [self.reasoning])
        return draft

    @property
    def answer(self) -> Answer:
        return self.draft.answer()[0]

    @property
    def is_wrong(self) -> bool | None:
        """The given label, or else the result of matching the gold answers. None if there is neither."""
        return self.wrong if self.wrong is not None or self.gold is None else not self.is_right(self.text)

    def _alternatives(self, position: int) -> list[Alternative]:
        values = self.top_logprobs[position] if self.top_logprobs else []
        texts = self.top_tokens[position] if position < len(self.top_tokens) else []
        return [Alternative(texts[i] if i < len(texts) else "", value) for i, value in enumerate(values)]


def _written(answer: Answer) -> list[Token]:
    thought = answer.reasoning.tokens if answer.reasoning else []
    return [*thought, *answer.tokens, *([answer.end] if answer.end else [])]


async def answer_to(question: Question, model: Model, alternatives: int | None) -> Answer:
    sampled = await model.sample(
        question.prompt,
        temperature=question.temperature,
        max_tokens=question.max_tokens,
        alternatives=alternatives,
    )
    return sampled.answers[0]


async def record(
    model: Model, questions: Sequence[Question], path: Path, alternatives: int, concurrency: int = 64
) -> list[Recording]:
    """Have `model` answer each question, appending to `path` and skipping those already there."""

    async def ask(question: Question) -> Recording:
        return Recording.of(question, model.name, await answer_to(question, model, alternatives))

    return await record_each(ask, questions, path, concurrency)


async def record_each(
    ask: Callable[[Question], Awaitable[Recording]],
    questions: Sequence[Question],
    path: Path,
    concurrency: int = 64,
    title: str = "Answering",
) -> list[Recording]:
    """Return an answer to each question, in order. Those whose `id` is in `path` are not asked again."""
    done = {recording.id: recording for recording in _resume(path)}

    async def keep(question: Question) -> None:
        done[question.id] = await ask(question)
        file.write(msgspec.json.encode(done[question.id]) + b"\n")
        file.flush()

    with _open_to_append(path) as file:
        await in_parallel(keep, [each for each in questions if each.id not in done], concurrency, title)
    return [done[question.id] for question in questions]


async def in_parallel(
    run: Callable[[Item], Awaitable[Result]], items: Iterable[Item], concurrency: int, title: str
) -> list[Result]:
    """Run `run` on the items with a progress bar, and return the results in order.

    A failure stops the rest.
    """
    listed, results = list(items), dict[int, Result]()
    waiting = enumerate(listed)

    async def work() -> None:
        for number, item in waiting:
            results[number] = await run(item)
            progress.advance(task)

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    with Progress(*columns, console=console, disable=not listed, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=len(listed))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* ComeAgainError as failures:
            raise failures.exceptions[0] from None
    return [results[number] for number in range(len(listed))]


def read_recordings(path: Path) -> list[Recording]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError) as error:
        raise ComeAgainError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return list(_parse(data.removeprefix(b"\xef\xbb\xbf"), path))


def _parse(data: bytes, path: Path) -> Iterator[Recording]:
    decoder = msgspec.json.Decoder(Recording)
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            try:
                yield decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise ComeAgainError(f"{path}, line {number}, is not a recorded answer. {error}.") from None


def _resume(path: Path) -> list[Recording]:
    data = path.read_bytes() if path.is_file() else b""
    whole = data[: data.rfind(b"\n") + 1]
    recordings = list(_parse(whole, path))
    if whole != data:
        # A killed run can leave half a line. Truncate it only if the file looks like a recordings file.
        if not data.startswith(b'{"id":'[: len(data)]):
            raise ComeAgainError(f"{path} does not hold recorded answers. Name another file.")
        path.write_bytes(whole)
    return recordings


def _open_to_append(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except OSError as error:
        raise ComeAgainError(f"Cannot write {path}: {error.strerror}.") from None
