"""What the pipeline needs from the backend, and from each of its stages."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, get_args

from msgspec import Struct

from .answer import Answer
from .calibration import Calibration
from .draft import Draft
from .findings import Consistency, Detection, Findings, Verification
from .prompt import Message, Origin, Prompt
from .reprompt.report import RepromptReport
from .verdict import Verdict

RepromptMode = Literal["off", "always", "on-flag"]
CheckMode = Literal["off", "doubtful", "always"]
JudgeMode = Literal["auto", "off", "doubtful", "always"]

TRUSTED: tuple[Origin, ...] = ("context", "system", "tool", "user", "index", "web")
DEFAULT_BUDGET = 16_000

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


class Backend(Protocol):
    """Every model call that one request causes. Each is counted, and may raise `BackendError`."""

    @property
    def name(self) -> str: ...

    @property
    def spent(self) -> Spent: ...

    @property
    def identity(self) -> tuple[str, str]:
        """The backend's URL and the model's name."""
        ...

    @property
    def judge(self) -> "Backend":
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


class Grounding(Struct, frozen=True):
    """What counts as evidence for a request, and how hard to look at it."""

    trusted: frozenset[Origin] = frozenset(TRUSTED)
    grounded: bool = False
    """Whether every claim needs support from the evidence, so that general knowledge does not count."""
    index: str | None = None
    """The folder of the document index."""


@dataclass(slots=True)
class Turn:
    """One request, as the stages see it."""

    prompt: Prompt
    """Always as the client wrote it."""
    model: Backend
    owner: str = ""
    """Who is asking. Nothing cached may pass between owners."""
    grounding: Grounding = field(default_factory=Grounding)
    samples: list[Draft] = field(default_factory=list)
    """The answers that the self-check asked for. Asking again tries them before it spends more."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """A cache of the stages' results, so that a stream's next sentence or a second answer repeats no work."""
    budget: int = DEFAULT_BUDGET
    """The extra tokens after which the request is not asked again.

    The judge's do not count. An answer's checks always run, but do count.
    """
    is_of_batch: bool = False
    """The request has several prompts, and this is a later one."""

    @property
    def may_ask_again(self) -> bool:
        return self.tokens_left > 0

    @property
    def tokens_left(self) -> int:
        """What remains of the budget for asking again. The judge's tokens do not count against it."""
        return self.budget - self.model.spent.tokens + self.model.spent.judge_tokens


class Reading(Protocol):
    """The scoring of one answer, which may grow between calls. No call repeats earlier work."""

    ONLY_RISES: ClassVar[bool]

    def so_far(self, answer: Answer, end: int) -> Detection:
        """The score and threshold of `answer.text[:end]`, which stops at a sentence end."""
        ...

    def finish(self, answer: Answer) -> Detection:
        """The same result, whether or not `so_far` was called on the way."""
        ...


class Detector(Protocol):
    """A classifier that scores an answer from its token probabilities."""

    @property
    def name(self) -> str: ...

    @property
    def threshold(self) -> float:
        """The default threshold, for a detection that has none of its own."""
        ...

    @property
    def alternatives(self) -> int:
        """How many alternatives to ask the backend for at each token."""
        ...

    @property
    def calibration(self) -> Calibration | None: ...

    def fitted_on(self, model: str) -> bool: ...

    def suits(self, model: str) -> bool: ...

    def read(self, prompt: Prompt, strict: bool = False) -> Reading: ...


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


@dataclass(slots=True)
class Attempt:
    """One judged answer."""

    answer: Answer
    verdict: Verdict
    findings: Findings | None = None
    draft: Draft | None = None
    prompt: Prompt | None = None
    """This choice's prompt, in a batch of prompts."""


class Ask(Protocol):
    async def __call__(self, question: str, after: str | None = None) -> Attempt | None:
        """Send the client's request again, as `Backend.ask` does, and judge the answer.

        It is judged as an answer to the original prompt. None if the call failed or the model called a tool.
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


class SelfChecker(Protocol):
    async def check(self, turn: Turn, answer: Answer) -> Consistency:
        """Keeps the answers that it asks for in `turn.samples`, and asks for none if there are some."""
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
