"""What the pipeline needs from the backend, and from each of its stages."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, get_args

from msgspec import Struct

from .answer import Answer
from .decision import decide
from .draft import Draft
from .findings import Findings, Verification
from .policy import DEFAULT_BUDGET, Grounding, Policy
from .prompt import Message, Prompt
from .reprompt.report import RepromptReport
from .scoring import Detector
from .verdict import Verdict

Result = TypeVar("Result")


class Sampled(Struct):
    """The answers of one call that a stage made, and the tokens that it used."""

    answers: list[Answer]
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Tokenized(Struct):
    """A text's length in tokens, and the model's context window if the backend reports it."""

    count: int
    context_window: int | None = None


class Spent(Struct):
    """The model calls and tokens that one request has used, beyond the client's own call."""

    calls: int = 0
    tokens: int = 0
    judge_tokens: int = 0
    """The part of `tokens` that went to the judge, most of which the prefix cache serves."""


class Segment(Struct):
    """An update to one choice's draft. An answer that is not streamed comes as a single segment."""

    choice: int
    draft: Draft
    last: bool
    prompt: Prompt | None = None
    """This choice's prompt, in a batch of prompts."""
    cuts: Sequence[tuple[int, int]] = ()
    """Where a stream can be cut: the characters and the tokens of the draft after each piece of text."""


class TextFilter(Protocol):
    """Edits an answer's text as it arrives, before it is checked or sent."""

    def feed(self, piece: str, last: bool = False) -> str:
        """The text that is settled so far. Some may be held for the next call, unless this is the `last`."""
        ...


class Model(Protocol):
    """A served model, for the stages' own calls. Each is counted in `spent`, and may raise `BackendError`."""

    @property
    def name(self) -> str: ...

    @property
    def spent(self) -> Spent: ...

    @property
    def identity(self) -> tuple[str, str]:
        """The backend's URL and the model's name."""
        ...

    async def sample(
        self,
        prompt: Prompt,
        *,
        n: int = 1,
        temperature: float = 0.0,
        max_tokens: int = 64,
        stop: Sequence[str] = (),
        alternatives: int | None = None,
    ) -> Sampled:
        """Sample answers to a stage's own prompt, without tools or thinking.

        They have logprobs only if `alternatives` is given.
        """
        ...

    def holds(self, prompt: Prompt) -> bool:
        """Whether `follow_up` sends the client's own messages, tools and template options for `prompt`."""
        ...

    async def follow_up(
        self, prompt: Prompt, turns: Sequence[Message], max_tokens: int, alternatives: int | None = None
    ) -> Sampled:
        """The greedy reply to a conversation that goes on with `turns`, without thinking or a JSON mode."""
        ...

    async def tokenize(self, text: str) -> Tokenized | None:
        """None if the backend has no tokenizer route."""
        ...

    async def force(self, prompt: Prompt, text: str, alternatives: int = 1) -> Answer:
        """The probabilities that the model gives to `text` as its answer."""
        ...


class Backend(Model, Protocol):
    """The model that answers a request. It can also be sent the client's own request."""

    @property
    def judge(self) -> Model:
        """The model that judges answers. It is this one, unless the operator named another."""
        ...

    def named(self, name: str) -> "Backend":
        """Another model, for the same request."""
        ...

    def generate(self, question: str | None = None) -> AsyncGenerator[Sequence[Segment]]:
        """Send the client's request, with `question` as its final message. Yields what arrives together."""
        ...

    async def ask(
        self, question: str | None = None, temperature: float | None = None, after: str | None = None
    ) -> Draft:
        """Send the client's request again, for a whole answer that could replace the first.

        `question` replaces the final message. With `after`, an answer, the conversation goes on with both.
        """
        ...


class Job(Struct, Generic[Result], frozen=True, tag=True):
    """Work for a local model, which gives a `Result`. Both must be types that msgspec can send."""

    @classmethod
    def result_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]

    @property
    def deadline(self) -> float | None:
        """The Unix time by which the result is needed. The scheduler refuses a job that would miss it."""
        return None

    @property
    def is_ahead(self) -> bool:
        """Whether the job only prepares for later ones, and so does not use up its owner's turn."""
        return False


class Work(Protocol):
    async def __call__(self, job: Job[Result], /) -> Result:
        """Run a job in the model process.

        Cancelling drops a job that has not begun. May raise `Overloaded`.
        """
        ...


@dataclass(frozen=True, eq=False)
class Turn:
    """One request, as the stages see it. A stage keeps its own state, in the session that it opens."""

    prompt: Prompt
    """Always as the client wrote it."""
    model: Backend
    owner: str = ""
    """Who is asking. Nothing cached may pass between owners."""
    grounding: Grounding = field(default_factory=Grounding)
    budget: int = DEFAULT_BUDGET
    """The extra tokens after which the request is not asked again.

    The judge's do not count. An answer's checks always run, but do count.
    """
    is_of_batch: bool = False
    """The request has several prompts, and this is a later one."""
    is_stored: bool = False
    """The backend keeps each request, and the client can continue the one whose answer it gets."""

    @property
    def may_ask_again(self) -> bool:
        return self.tokens_left > 0

    @property
    def tokens_left(self) -> int:
        """What remains of the budget for asking again. The judge's tokens do not count against it."""
        return self.budget - self.model.spent.tokens + self.model.spent.judge_tokens


class Evaluator(Protocol):
    """Gives token probabilities to text that came without any."""

    @property
    def detector(self) -> Detector:
        """The classifier that was fitted for this evaluator."""
        ...

    def model_name(self, turn: Turn) -> str:
        """The model whose probabilities `force` gives."""
        ...

    async def force(self, turn: Turn, text: str) -> Answer: ...


@dataclass(frozen=True)
class Attempt:
    """One checked answer. Its verdict follows from its fields, so a changed copy has a verdict of its own."""

    answer: Answer
    findings: Findings
    policy: Policy
    draft: Draft | None = None
    """The answer as it came, with the name of the model that wrote it."""
    prompt: Prompt | None = None
    """This choice's prompt, in a batch of prompts."""
    floor: float | None = None
    """The least score that it may have, if it was picked as the best of several."""
    reprompt: RepromptReport | None = None
    sent: int | None = None
    """How many of its characters the client had when the action was taken. None if no action applies yet."""

    @cached_property
    def verdict(self) -> Verdict:
        return decide(self.findings, self.policy, self.floor, self.reprompt, self.sent)


class Ask(Protocol):
    async def __call__(self, question: str, after: str | None = None) -> Attempt | None:
        """Send the client's request again, as `Backend.ask` does, and check the answer.

        It is checked as an answer to the original prompt. None if the call failed or the model called a tool.
        """
        ...


class Reprompter(Protocol):
    """The pipeline fills in the reports' `extra_calls` and `extra_tokens`."""

    async def rewrite(self, turn: Turn) -> RepromptReport:
        """Mode `always`: `report.prompt` is sent in place of the final message if `report.applied`."""
        ...

    async def retry(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        """Mode `on-flag`: the attempt to deliver, which may be `flagged` itself."""
        ...


class Verifier(Protocol):
    """The check against evidence, which reads only the origins in `turn.grounding.trusted`.

    An exception, or a reason that is not in `NOT_NEEDED`, counts as a failure.
    """

    def has_evidence(self, turn: Turn) -> bool:
        """Whether the request itself holds evidence. This runs for every request, so it must be quick."""
        ...

    async def verify(self, turn: Turn, answer: Answer, end: int | None = None) -> Verification:
        """Check an answer against the evidence. With `end`, only a stream's `answer.text[:end]`."""
        ...

    async def repair(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        """Ask again with the reason for the flag: the attempt to deliver, which may be `flagged` itself."""
        ...


class SharedCache(Protocol):
    """A cache that replicas share. It never raises: a failure is a miss."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...
