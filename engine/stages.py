"""What the pipeline needs from each of its stages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec import Struct

from .answer import Answer
from .prompt import Prompt
from .reprompt.report import RepromptReport
from .verdict import Features, Reason, Span, Verdict

RepromptMode = Literal["off", "always", "on-flag"]
EvidenceMode = Literal["off", "doubtful", "always"]


class Sampled(Struct):
    answers: list[Answer]
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Tokenized(Struct):
    count: int
    context_window: int | None = None


class Model(Protocol):
    """The served model, for a stage's own calls. They carry no tools, and thinking is off."""

    @property
    def name(self) -> str: ...

    def named(self, name: str) -> "Model":
        """Another model on the same backend, under the same key."""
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
        """Answers have tokens only if `alternatives` is given. Raises `BackendError`."""
        ...

    async def tokenize(self, text: str) -> Tokenized | None:
        """None if the backend has no tokenizer route."""
        ...

    async def force(self, prompt: Prompt, text: str, alternatives: int = 1) -> Answer:
        """The probabilities that the model gives to `text` as its answer. Raises `BackendError`."""
        ...


@dataclass(slots=True)
class Turn:
    """One request, as the stages see it."""

    prompt: Prompt
    """Always as the client wrote it."""
    model: Model
    owner: str = ""
    """A digest of the client's API key. Nothing cached may pass between owners."""


class Detection(Struct, kw_only=True):
    score: float | None = None
    reason: Reason | None = None
    features: Features | None = None
    spans: list[Span] = []
    note: str | None = None
    inputs: list[list[float]] = []
    """The classifier's input rows. They hold no text, and are stored so that feedback can refit it."""


class Reading(Protocol):
    """The scoring of one answer, which may grow between calls. No call repeats earlier work."""

    def so_far(self, answer: Answer, end: int) -> float | None:
        """The running score of `answer.text[:end]`, which stops at a sentence end. None: no claim yet."""
        ...

    def finish(self, answer: Answer) -> Detection:
        """The same result, whether or not `so_far` was called on the way."""
        ...


class Detector(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def threshold(self) -> float: ...

    @property
    def alternatives(self) -> int:
        """How many alternatives to ask the backend for at each token."""
        ...

    def fitted_on(self, model: str) -> bool: ...

    def read(self, prompt: Prompt) -> Reading: ...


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
    tokens: int = 0
    """Prompt and completion tokens that it cost."""
    inputs: list[list[float]] = field(default_factory=list)
    """See `Detection.inputs`."""
    start: int = 0
    """Where the answer starts in the text that the client receives: after an echo or inline reasoning."""


class Ask(Protocol):
    async def __call__(self, question: str, passages: Sequence[str] = ()) -> Attempt | None:
        """Send the client's request again with `question` as its final message, and judge the answer.

        The answer is judged against the original prompt, with `passages` added to what the model read.
        None if the call failed or the model called a tool.
        """
        ...


class Reprompter(Protocol):
    async def rewrite(self, turn: Turn) -> RepromptReport:
        """Mode `always`: `report.prompt` is sent in place of the final message if `report.applied`."""
        ...

    async def retry(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        """Mode `on-flag`: the attempt to deliver, which may be `flagged` itself."""
        ...


class Verifier(Protocol):
    async def verify(self, turn: Turn, answer: Answer, verdict: Verdict, mode: EvidenceMode) -> Verdict:
        """A new verdict with `evidence`, and with the joined score and spans if the check ran.

        The pipeline sets `flagged` and `action` from the result.
        """
        ...

    async def repair(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        """Ask again with retrieved passages: the attempt to deliver, which may be `flagged` itself."""
        ...


class SharedCache(Protocol):
    """A cache that replicas share. It never raises: a failure is a miss."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...
