"""Answers with their token probabilities, kept as JSON Lines so that no question is asked twice."""

import asyncio
import gzip
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
from msgspec import Struct

from ..engine.align import align
from ..engine.answer import Alternative, Answer, Token
from ..engine.errors import ComeAgainError
from ..engine.grading import answers_question
from ..engine.prompt import Message, Prompt
from ..engine.stages import Model

FORMAT = 1
# JSON has no -inf, and this is what vLLM and OpenAI write in its place.
_IMPOSSIBLE = -9999.0


class Question(Struct, kw_only=True):
    id: str = ""
    messages: list[dict[str, str]]
    temperature: float = 0.0
    max_tokens: int = 48
    gold: list[str] | None = None
    """Accepted answers. An empty list means that no answer is right."""
    wrong: bool | None = None

    def __post_init__(self) -> None:
        if not all("role" in message and "content" in message for message in self.messages):
            raise ValueError("Each message needs a `role` and a `content`")

    @property
    def prompt(self) -> Prompt:
        return Prompt(tuple(Message(message["role"], message["content"]) for message in self.messages))


class Recording(Question, kw_only=True):
    format: int = FORMAT
    model: str = ""
    text: str
    reasoning: str = ""
    finish_reason: str = "stop"
    tokens: list[str]
    """All that the model wrote: any reasoning, the text, and the end token."""
    logprobs: list[float]
    top_logprobs: list[list[float]] = []
    top_tokens: list[list[str]] = []
    """May be left out: only the values of the alternatives are needed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != FORMAT:
            raise ValueError(f"Its format is {self.format}, and this version reads format {FORMAT}")
        if len(self.tokens) != len(self.logprobs) or len(self.top_logprobs) not in (0, len(self.tokens)):
            raise ValueError("`tokens`, `logprobs` and `top_logprobs` differ in length")

    @classmethod
    def of(cls, question: Question, model: str, answer: Answer) -> Self:
        thought = answer.reasoning.tokens if answer.reasoning else []
        tokens = [*thought, *answer.tokens, *([answer.end] if answer.end else [])]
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
    def answer(self) -> Answer:
        tokens = [Token(text, self.logprobs[i], self._alternatives(i)) for i, text in enumerate(self.tokens)]
        answer = align(self.text, tokens, self.reasoning)
        answer.truncated = self.finish_reason == "length"
        return answer

    @property
    def is_wrong(self) -> bool | None:
        if self.wrong is not None or self.gold is None:
            return self.wrong
        return not answers_question(self.text, self.gold, self.prompt.question.rpartition("\n\n")[2])

    def _alternatives(self, position: int) -> list[Alternative]:
        values = self.top_logprobs[position] if self.top_logprobs else []
        texts = self.top_tokens[position] if position < len(self.top_tokens) else []
        return [Alternative(texts[i] if i < len(texts) else "", value) for i, value in enumerate(values)]


def read_recordings(path: Path) -> list[Recording]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError) as error:
        raise ComeAgainError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return list(_parse(data.removeprefix(b"\xef\xbb\xbf"), path))


def write_recording(file: BinaryIO, recording: Recording) -> None:
    file.write(msgspec.json.encode(recording) + b"\n")
    file.flush()


async def record(
    model: Model,
    questions: Sequence[Question],
    path: Path,
    alternatives: int,
    concurrency: int = 64,
    on_answer: Callable[[Recording], object] | None = None,
) -> list[Recording]:
    return await record_each(
        partial(record_one, model, alternatives), questions, path, concurrency, on_answer
    )


async def record_each(
    ask: Callable[[Question], Awaitable[Recording]],
    questions: Sequence[Question],
    path: Path,
    concurrency: int = 64,
    on_answer: Callable[[Recording], object] | None = None,
) -> list[Recording]:
    """An answer to each question, in order. Those whose `id` is already in `path` are not asked again."""
    done = {recording.id: recording for recording in _resume(path)}
    waiting = iter([question for question in questions if question.id not in done])

    async def work(file: BinaryIO) -> None:
        for question in waiting:
            done[question.id] = recording = await ask(question)
            write_recording(file, recording)
            if on_answer:
                on_answer(recording)

    with _open_to_append(path) as file:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work(file))
        except* ComeAgainError as failures:
            raise failures.exceptions[0] from None
    return [done[question.id] for question in questions]


async def record_one(model: Model, alternatives: int, question: Question) -> Recording:
    sampled = await model.sample(
        question.prompt,
        temperature=question.temperature,
        max_tokens=question.max_tokens,
        alternatives=alternatives,
    )
    return Recording.of(question, model.name, sampled.answers[0])


def _parse(data: bytes, path: Path) -> Iterator[Recording]:
    decoder = msgspec.json.Decoder(Recording)
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            try:
                yield decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise ComeAgainError(f"{path}, line {number}, is not a recorded answer. {error}.") from None


def _resume(path: Path) -> list[Recording]:
    if not path.is_file():
        return []
    data = path.read_bytes()
    whole = data[: data.rfind(b"\n") + 1]
    recordings = list(_parse(whole, path))
    if whole != data:
        # A run that was killed can leave half a line. Any other file is not ours to shorten.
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
