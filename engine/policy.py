"""What to do about a verdict, and how far a request may change that."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Struct, structs

from .errors import ComeAgainError
from .stages import Detector, EvidenceMode, RepromptMode
from .verdict import COULD_NOT_CHECK, Action, Verdict

Hold = Literal["sentence", "whole"]

NOTICE = "\n\n(This answer may be inaccurate. Please check it against a reliable source.)"
REPLACEMENT = "I can't give a reliable answer to that."


def is_stronger(action: Action, other: Action) -> bool:
    return get_args(Action).index(action) > get_args(Action).index(other)


class PolicyError(ComeAgainError):
    """A request asked for what the operator does not allow."""


class Options(Struct, forbid_unknown_fields=True):
    """The `comeagain` object of a request."""

    reprompt: RepromptMode | bool | None = None
    action: Action | None = None
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    context: str | list[str] | None = None

    @property
    def passages(self) -> tuple[str, ...]:
        given = [self.context] if isinstance(self.context, str) else self.context or ()
        return tuple(passage for passage in given if passage.strip())


@dataclass(frozen=True, slots=True)
class Policy:
    detector: Detector
    action: Action = "flag"
    threshold: float | None = None
    """Set by the operator. Otherwise each classifier's own threshold holds."""
    ceiling: float = 1.0
    """Set by a request. It can lower a threshold but never raise one."""
    fail_closed: bool = False
    hold: Hold = "sentence"
    stream_reasoning: bool = False
    notice: str = NOTICE
    replacement: str = REPLACEMENT
    reprompt: RepromptMode = "off"
    evidence: EvidenceMode | None = None
    """None: only for a request that gives a context."""
    allow_loosening: bool = False
    locked: tuple[str, ...] = ()
    trust_context: bool = False

    def limit(self, own_threshold: float) -> float:
        """The threshold in force for a classifier that comes with `own_threshold`."""
        return min(own_threshold if self.threshold is None else self.threshold, self.ceiling)

    def decide(self, verdict: Verdict) -> Verdict:
        """Fill in what follows from a verdict's score."""
        verdict.action = self.action
        verdict.threshold = self.limit(verdict.threshold)
        verdict.flagged = None if verdict.score is None else verdict.score >= verdict.threshold
        return verdict

    def acts_on(self, verdict: Verdict) -> bool:
        return bool(verdict.flagged) or (self.fail_closed and verdict.reason in COULD_NOT_CHECK)

    @property
    def distrusts_context(self) -> bool:
        """A client could otherwise lift a block by supplying its own evidence."""
        return self.action == "block" and not self.trust_context

    def stricter(self, with_context: Verdict, without: Verdict) -> Verdict:
        """The verdict when a client's context may raise the score, but not lower it."""
        score, before = with_context.score or 0, without.score or 0
        if with_context.flagged:
            return structs.replace(with_context, score=max(score, before))
        if score >= before and not self.acts_on(without):
            return with_context
        return structs.replace(without, evidence=with_context.evidence)

    def blocks_blindly(self, model: str) -> bool:
        """Whether `block` would rest on a threshold that was chosen for another model."""
        explicit = self.threshold is not None or self.ceiling < 1
        return self.action == "block" and not explicit and not self.detector.fitted_on(model)

    def with_options(self, options: Options) -> Self:
        for name in self.locked:
            if getattr(options, name) is not None:
                raise PolicyError(f"The operator does not allow comeagain.{name} in requests.")
        policy = replace(self, action=self._action(options.action), reprompt=self._reprompt(options.reprompt))
        if options.threshold is None:
            return policy
        if self.allow_loosening:
            return replace(policy, threshold=options.threshold)
        if options.threshold > (limit := self.limit(self.detector.threshold)):
            raise PolicyError(f"comeagain.threshold may not be above the operator's {limit:g}.")
        return replace(policy, ceiling=options.threshold)

    def _action(self, wanted: Action | None) -> Action:
        if wanted and is_stronger(self.action, wanted) and not self.allow_loosening:
            raise PolicyError(f"comeagain.action may not be weaker than the operator's {self.action!r}.")
        return wanted or self.action

    def _reprompt(self, wanted: RepromptMode | bool | None) -> RepromptMode:
        if wanted is True:
            return "always" if self.reprompt == "off" else self.reprompt
        return "off" if wanted is False else wanted or self.reprompt
