"""Reads a table's questions, answers, gold answers and labels, and asks the model for missing answers."""

import hashlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from ..engine.errors import ComeAgainError
from ..engine.prompt import Message, Passage, Prompt
from ..engine.record import Record, from_row, is_exported
from ..engine.stages import Model
from ..runtime.dialects.messages import read_message, write_message
from ..runtime.rows import CONTEXT_COLUMNS, Row
from ..runtime.tables import read_records
from .recordings import Question, Recording, answer_to, record_each

SYSTEM = "Answer in one short sentence."

QUESTION = ("question", "prompt", "query", "user_query", "input", "instruction")
PASSAGE = (*CONTEXT_COLUMNS, "passage", "document")
EVIDENCE = (*PASSAGE, "wiki_bio_text")
RESPONSE = ("response", "model_answer", "output", "completion", "chatgpt_response")
GOLD = (
    *("gold", "gold_answer", "gold_answers", "golden_answer", "correct_answer", "right_answer", "answers"),
    *("possible_answers", "aliases", "reference", "expected", "expected_answer", "ground_truth", "target"),
)
WRONG = ("wrong", "is_wrong", "hallucinated", "hallucination", "is_hallucination", "incorrect")
RIGHT = ("correct", "is_correct", "right")

_ROLES = ("system", "user", "assistant", "tool")
_MEANS_WRONG: dict[str, bool] = dict.fromkeys(("wrong", "hallucinated", "hallucination", "incorrect"), True)
_MEANS_WRONG |= dict.fromkeys(("right", "correct", "factual", "accurate"), False)
_MEANS_RIGHT = {word: not wrong for word, wrong in _MEANS_WRONG.items()}


class Asking(Struct, frozen=True):
    """The default system message and sampling options for a table's questions."""

    system: str | None = None
    temperature: float = 0.0
    max_tokens: int = 128


class Case(Struct):
    """One row of a table: a question, and its answer if known. `where` locates the row for error messages."""

    where: str
    question: Question
    text: str | None = None
    """The answer, if the table has one."""
    recorded: Recording | None = None
    """The answer with its token probabilities, if the table has those."""

    @property
    def has_truth(self) -> bool:
        """Whether the row has a label or a gold answer."""
        return self.question.wrong is not None or self.question.gold is not None

    @property
    def graded(self) -> Recording:
        """The recording with the table's current gold answers and label, which may have been corrected."""
        assert self.recorded is not None
        return structs.replace(self.recorded, gold=self.question.gold, wrong=self.question.wrong)


def read_cases(source: str | Path, limit: int | None = None, asking: Asking | None = None) -> list[Case]:
    return cases_in(read_records(source, limit), asking)


def cases_in(rows: Sequence[Row], asking: Asking | None = None) -> list[Case]:
    columns = {name for row in rows for name in row.fields}
    # A lone `answer` column is the gold answer. Beside a label or a gold column, it is the model's.
    answer_is_gold = columns.isdisjoint({*WRONG, *RIGHT, "label", *GOLD} - {"aliases"})
    if answer_is_gold or not columns.isdisjoint(RESPONSE):
        gold_columns, answers = (*GOLD, "answer"), RESPONSE
    else:
        gold_columns, answers = GOLD, ("answer", "text")
    return [_case(row, gold_columns, answers, asking or Asking()) for row in rows]


def records_in(rows: Sequence[Row]) -> list[Record] | None:
    """Parse the rows as stored records, or return None unless `comeagain export` wrote them."""

    def read(row: Row) -> Record:
        try:
            return from_row(row.fields)
        except ComeAgainError as error:
            raise row.error(str(error)) from None

    return list(map(read, rows)) if is_exported(rows[0].fields) else None


def read_questions(
    source: str | Path, start: int = 0, limit: int | None = None, system: str = SYSTEM, distractors: int = 0
) -> list[Question]:
    """Read the questions that have a gold answer.

    Each follows its passage, mixed with `distractors` others.
    """
    rows = read_records(source)
    passages = sorted(set(filter(None, map(_passage, rows))))
    if distractors >= max(1, len(passages)):
        raise ComeAgainError(
            f"{distractors} distractors need more than that many passages in a context column."
        )

    def read(row: Row) -> Question:
        document = []
        if own := _passage(row):
            document = random.Random(own).sample([other for other in passages if other != own], distractors)
            document.insert(distractors // 2, own)
        gold = [*row.texts("gold", "answer", *GOLD, separator="|"), *row.texts("aliases", separator="|")]
        return question_of("\n\n".join([*document, row.text(*QUESTION)]), gold, system)

    if answerable := {each.id: each for each in map(read, rows[start:][:limit]) if each.gold}:
        return list(answerable.values())
    raise ComeAgainError(f"{source} has no question with a gold answer from row {start} on.")


def question_of(text: str, gold: Sequence[str], system: str = SYSTEM) -> Question:
    """Build a question whose id is a hash of its messages.

    Saved results use the id, so the hash must not change.
    """
    pairs = [("system", system), ("user", text)] if system else [("user", text)]
    spelled = ", ".join(f"Message(role={role!r}, text={content!r})" for role, content in pairs)
    name = hashlib.sha256(f"({spelled}{',' * (len(pairs) == 1)})".encode()).hexdigest()[:16]
    return Question(
        id=name, messages=[{"role": role, "content": each} for role, each in pairs], gold=list(gold)
    )


@dataclass(frozen=True)
class Answering:
    """Gets each case's answer with its token probabilities, caching them so that a stopped run resumes."""

    cache: Path
    concurrency: int = 64

    async def by_model(
        self, title: str, model: Model, alternatives: int | None, cases: Sequence[Case]
    ) -> list[Case]:
        """Have the model answer each question, or compute its logprobs for the answer that the case has."""

        async def respond(case: Case) -> Recording:
            if case.text is None:
                answer = await answer_to(case.question, model, alternatives)
            else:
                answer = await model.force(case.question.prompt, case.text, alternatives or 1)
            return Recording.of(case.question, model.name, answer)

        return await self.each(title, model.name, alternatives, cases, respond)

    async def each(
        self,
        title: str,
        source: str,
        alternatives: int | None,
        cases: Sequence[Case],
        respond: Callable[[Case], Awaitable[Recording]],
    ) -> list[Case]:
        """Call `respond` on each uncached case.

        The cache key includes `title`, `source` and `alternatives`.
        """
        keys = [digest(title, source, alternatives, case.question.id, case.text) for case in cases]
        by_key = dict(zip(keys, cases, strict=True))

        async def ask(question: Question) -> Recording:
            try:
                return structs.replace(await respond(by_key[question.id]), id=question.id)
            except ComeAgainError as error:
                raise ComeAgainError(
                    f"{by_key[question.id].where}: {error}\n"
                    f"The answers so far are in {self.cache}. Run the command again to go on."
                ) from None

        questions = [structs.replace(case.question, id=key) for key, case in by_key.items()]
        found = {
            each.id: each for each in await record_each(ask, questions, self.cache, self.concurrency, title)
        }
        return [
            structs.replace(case, text=found[key].text, recorded=found[key])
            for key, case in zip(keys, cases, strict=True)
        ]


def read_messages(
    row: Row, system: str | None = None, passages: Sequence[Passage] = ()
) -> tuple[Message, ...]:
    """Return a row's conversation, or build one from its question and `system`.

    The `passages` go before the user's latest message, unless the conversation already quotes them.
    """
    texts, messages = [passage.text for passage in passages], _conversation(row)
    if messages is None:
        system = row.optional_text("system", "system_prompt") or system
        return Prompt.of("\n\n".join([*texts, row.text(*QUESTION)]), system).messages
    latest = max((number for number, each in enumerate(messages) if each.role == "user"), default=None)
    if latest is None:
        raise row.error('"messages" has no message from the user.')
    unquoted = [text for text in texts if not any(text in each.text for each in messages)]
    question = structs.replace(messages[latest], text="\n\n".join([*unquoted, messages[latest].text]))
    return (*messages[:latest], question, *messages[latest + 1 :])


def read_evidence(row: Row) -> Prompt:
    """Return what a row's answer is checked against: its conversation or question, and its context."""
    messages, context = _conversation(row), row.context(*EVIDENCE)
    if not (messages or context):
        raise row.error('there is nothing to check the answer against. Give it a "context" or "messages".')
    if messages is None:
        question = row.optional_text(*QUESTION, "message")
        messages = (Message("user", question),) if question else ()
    return Prompt(messages, context)


def answer_columns(row: Row) -> tuple[str, ...]:
    """Return the column names for the model's answer. Beside a `response`, `answer` is the gold one."""
    return RESPONSE if row.column(*RESPONSE) else ("answer", "text", *RESPONSE)


def require_label(row: Row) -> bool:
    """Return whether the row labels its answer as wrong. Raises if it has no label."""
    wrong = read_label(row)
    if wrong is None:
        return row.flag(*WRONG, *RIGHT, "label")
    return wrong


def read_label(row: Row) -> bool | None:
    """Return whether the row labels its answer as wrong, or None if it has no label."""
    if row.get(*WRONG) is not None:
        return row.flag(*WRONG, words=_MEANS_WRONG)
    if row.get(*RIGHT) is not None:
        return not row.flag(*RIGHT, words=_MEANS_RIGHT)
    label = row.optional_text("label")
    if label is not None and label.casefold() not in _MEANS_WRONG:
        raise row.error(
            f'a "label" of {label[:40]!r} could mean either. Name the column "wrong" or "correct", '
            "or write those words in it."
        )
    return None if label is None else _MEANS_WRONG[label.casefold()]


def read_recording(row: Row) -> Recording | None:
    """Parse the row as a `Recording`, or return None if it has no tokens and logprobs."""
    if row.get("tokens") is None or row.get("logprobs") is None:
        return None
    try:
        return msgspec.convert(row.fields, Recording)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise row.error(f"this is not a recorded answer. {error}.") from None


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _case(row: Row, gold_columns: tuple[str, ...], answers: tuple[str, ...], asking: Asking) -> Case:
    if recorded := read_recording(row):
        question = Question(**{name: getattr(recorded, name) for name in Question.__struct_fields__})
        return Case(row.where, _named(question, recorded.text), recorded.text, recorded)
    wrong = read_label(row)
    text = row.optional_text(*answers) if wrong is None else row.text(*answers)
    gold = [alias for column in gold_columns for alias in row.texts(column, separator="|")]
    messages = read_messages(row, asking.system, row.context(*PASSAGE))
    question = Question(
        messages=list(map(write_message, messages)),
        temperature=asking.temperature,
        max_tokens=asking.max_tokens,
        gold=gold or None,
        wrong=wrong,
    )
    return Case(row.where, _named(question, text), text)


def _passage(row: Row) -> str:
    return "\n\n".join(passage.text for passage in row.context(*PASSAGE))


def _named(question: Question, text: str | None) -> Question:
    name = digest(question.messages, question.temperature, question.max_tokens, text)
    return structs.replace(question, id=name)


class _Message(Struct):
    """What a message in a table must have at least."""

    role: str
    content: str | list[dict[str, Any]] | None = None


def _conversation(row: Row) -> tuple[Message, ...] | None:
    """Read the row's chat messages as the proxy reads a request's, or return None if it has none."""
    value = row.get("messages", "prompt")
    if row.get("messages") is None and not isinstance(value, list):
        return None
    try:
        given = msgspec.json.decode(value if isinstance(value, str) else msgspec.json.encode(value))
        msgspec.convert(given, list[_Message])
    except (ValueError, TypeError, RecursionError) as error:
        raise row.error(f'"messages" must be a JSON list of roles and contents. {error}.') from None
    messages = tuple(map(read_message, given))
    for message in messages:
        # A check would pass over such a message, and nothing else would say so.
        if message.role not in _ROLES:
            raise row.error(f"a message's role is {message.role[:40]!r}. Use one of: {', '.join(_ROLES)}.")
    return messages
