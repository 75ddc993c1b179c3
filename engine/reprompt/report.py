"""What the verdict says about reprompting."""

from typing import Literal, Self

from msgspec import Struct, structs

Method = Literal["ig", "dig", "sig"]

Selection = Literal["confidence", "comprehension"]

WITH_THE_REASON = "with_the_reason"
"""A kind of candidate: a message after the flagged answer, with its doubtful words and the evidence."""
WITH_THE_PASSAGES = "with_the_passages"
"""A kind of candidate: the user's message with a search's passages before it, and no earlier answer."""

Rejection = Literal["too_close", "not_a_rewording", "changed_detail", "not_entailed"]
"""The gate that stopped a paraphrase."""

Reason = Literal[
    "not_installed",
    "not_a_user_message",
    "not_flagged",
    "not_sampled",
    "tool_call",
    "several_choices",
    "already_streamed",
    "stored_response",
    "no_question",
    "too_long",
    "no_paraphrase",
    "no_evidence",
    "original_best",
    "no_better_answer",
    "over_budget",
    "deadline",
    "overloaded",
    "backend_error",
    "error",
]
"""Why a prompt was left as it was, or a flagged answer kept."""


class WordWeight(Struct, frozen=True):
    """How much `text[start:end]` of a candidate moved the model. A candidate's weights sum to 1."""

    start: int
    end: int
    weight: float


class Candidate(Struct, kw_only=True):
    """One wording of the question."""

    text: str | None
    """Null where it was not stored, and for a message that quotes evidence."""
    kind: str = ""
    """How it was made, such as `original` or `paraphrase`. It is shown as spelled, and more may come."""
    original: bool = False
    restated: bool = False
    """It holds the question letter for letter, so no gate judged it."""
    chosen: bool = False
    rejected: Rejection | None = None
    entailment: float | None = None
    """The entailment between this wording and the original, in the weaker of the two directions."""
    distance: float | None = None
    """The cosine between its word attributions and the mean of all wordings'. Higher is nearer."""
    topic: float | None = None
    """The same cosine, with each word weighted by its topic."""
    comprehension: float | None = None
    """The mean of `distance` and `topic`."""
    confidence: float | None = None
    """The mean logprob of the first tokens of the answer to this wording."""
    words: list[WordWeight] = []
    risk: float | None = None
    """In mode `on-flag`, the score of the answer to this wording."""

    def __post_init__(self) -> None:
        if not self.kind:
            self.kind = "original" if self.original else "restatement" if self.restated else "paraphrase"


class RepromptReport(Struct, kw_only=True):
    """What reprompting did for one request, or why it did nothing."""

    applied: bool = False
    prompt: str | None = None
    """The final message as it was sent, if it changed."""
    pauses: int = 0
    reason: Reason | None = None
    model: str | None = None
    """The model that answered, if the question was escalated to another."""
    cached: bool = False
    extra_calls: int = 0
    extra_tokens: int = 0
    seconds: float = 0.0
    methods: list[Method] = []
    """The attribution methods that finished in time."""
    candidates: list[Candidate] = []
    """The original question first, then its paraphrases and restatements."""

    def withdrawn(self, reason: Reason) -> Self:
        """This report, for a rewritten prompt that was not used after all."""
        return structs.replace(self, applied=False, prompt=None, pauses=0, reason=reason)

    def without_text(self) -> Self:
        """A copy that is safe to store: it holds none of the user's words."""
        candidates = [structs.replace(candidate, text=None, words=[]) for candidate in self.candidates]
        return structs.replace(self, prompt=None, candidates=candidates)
