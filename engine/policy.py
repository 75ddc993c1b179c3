"""What to do about a verdict, and how far a request may change that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Struct, structs

from .calibration import Calibration, Setup
from .errors import ComeAgainError
from .prompt import TRUSTED, Origin, Passage, as_context
from .scoring import Detector
from .verdict import Action, Unchecked

RepromptMode = Literal["off", "always", "on-flag"]
CheckMode = Literal["off", "doubtful", "always"]
JudgeMode = Literal["auto", "off", "doubtful", "always"]
Hold = Literal["sentence", "whole"]
Exposure = Literal["own", "full", "flag", "none"]
LocalizedText = str | Mapping[str, str]
"""One text, or a text for each language. The first entry also serves the languages that are not listed."""

NOTICE = "\n\n(This answer may be inaccurate. Please check it against a reliable source.)"
REPLACEMENT = "I can't give a reliable answer to that."

DEFAULT_BUDGET = 16_000
MAX_PASSAGES = 20_000
IN_REQUEST: frozenset[Origin] = frozenset({"context", "system", "tool", "user"})


def is_stronger(action: Action, other: Action) -> bool:
    """Whether `action` is stricter than `other`, in the order flag, warn, block."""
    return get_args(Action).index(action) > get_args(Action).index(other)


class PolicyError(ComeAgainError):
    """A request asked for what the operator does not allow."""


class Sourced(Struct, forbid_unknown_fields=True):
    """A passage of a request's context, with the name of its source."""

    text: str
    source: str | None = None


Context = str | Sourced | Annotated[list[str | Sourced], Meta(max_length=MAX_PASSAGES)] | None


def passages_of(context: Context) -> tuple[Passage, ...]:
    given = context if isinstance(context, list) else [context] if context else []
    return as_context(each if isinstance(each, str) else (each.text, each.source) for each in given)


class RequestOptions(Struct, forbid_unknown_fields=True):
    """The `comeagain` object of a request."""

    reprompt: RepromptMode | bool | None = None
    action: Action | None = None
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    context: Context = None


class Grounding(Struct, frozen=True):
    """What counts as evidence for a request, and how hard to look at it."""

    trusted: frozenset[Origin] = frozenset(TRUSTED)
    grounded: bool = False
    """Whether every claim needs support from the evidence, so that general knowledge does not count."""
    index: str | None = None
    """The folder of the document index."""


@dataclass(frozen=True, slots=True)
class Policy:
    """The settings in force for one request: which checks run, and what happens to a flagged answer."""

    detector: Detector
    action: Action = "flag"
    threshold: float | None = None
    """Set by the operator. Otherwise each classifier's own threshold holds."""
    ceiling: float = 1.0
    """Set by a request. It can lower a threshold but never raise one."""
    fail_closed: bool | None = None
    """Whether the action also applies to an answer that could not be checked.

    None means only under `block`.
    """
    shadow: bool = False
    sample: float = 1.0
    expose: Exposure = "own"
    hold: Hold = "sentence"
    stream_reasoning: bool = False
    notice: LocalizedText = NOTICE
    replacement: LocalizedText = REPLACEMENT
    replacement_json: str | None = None
    reprompt: RepromptMode = "off"
    escalate_model: str | None = None
    max_extra_tokens: int = DEFAULT_BUDGET
    self_check: CheckMode = "off"
    evidence: CheckMode | None = None
    """When to check against evidence. None means only for a request that holds evidence of its own."""
    judge: JudgeMode = "off"
    grounding: Grounding = field(default_factory=Grounding)
    checker: str = ""
    allow_loosening: bool = False
    locked: tuple[str, ...] = ()
    trust_context: bool = False
    calibrates: bool = True
    setup: Setup = field(init=False)

    def __post_init__(self) -> None:
        grounding, calibration = self.grounding, self.detector.calibration
        setup = Setup(
            "off" if self.shadow else self.reprompt,
            self.self_check,
            self.evidence,
            "off" if self.judge == "auto" and not (calibration and calibration.needs_judge) else self.judge,
            grounding.grounded,
            tuple(sorted(grounding.trusted)),
            bool(self.distrusted),
            self.checker,
            PurePath(grounding.index or "").name,
            self.escalate_model if self.reprompt == "on-flag" and not self.shadow else None,
            self.sample,
        )
        if setup.is_steered:
            setup = structs.replace(
                setup, threshold=calibration.steering_threshold if calibration else self.threshold
            )
        object.__setattr__(self, "setup", setup)

    def limit(self, own_threshold: float) -> float:
        """The threshold in force for a classifier that comes with `own_threshold`."""
        return min(own_threshold if self.threshold is None else self.threshold, self.ceiling)

    @property
    def calibration(self) -> Calibration | None:
        return self.detector.calibration if self.calibrates else None

    @property
    def uncalibrated(self) -> Self:
        """This policy without its calibration, for the choices before the final verdict.

        Those are which answers are doubtful, which to ask again and which to keep.
        """
        if (calibration := self.calibration) is None:
            return self
        return replace(self, calibrates=False, threshold=calibration.steering_threshold, ceiling=1.0)

    def acts_on(self, flagged: bool | None, unchecked: Sequence[Unchecked]) -> bool:
        """Whether the action applies: the answer is flagged, or unchecked if the policy fails closed."""
        closed = self.action == "block" if self.fail_closed is None else self.fail_closed
        return bool(flagged or (closed and unchecked))

    @property
    def withholds(self) -> bool:
        return self.action == "block" and not self.shadow

    @property
    def distrusted(self) -> frozenset[Origin]:
        """The origins of evidence that may raise a score but never lower it.

        Otherwise a client could lift a block by writing its own evidence. An operator who turns `evidence` on
        is taken to trust the conversation, which the model read too, but not `context`.
        """
        if self.action != "block" or self.trust_context:
            return frozenset()
        return frozenset({"context"}) if self.evidence else IN_REQUEST

    def blocks_blindly(self, model: str) -> bool:
        """Whether `block` would rest on a threshold that was chosen for another model."""
        explicit = self.threshold is not None or self.ceiling < 1
        return self.withholds and not explicit and not self.detector.suits(model)

    def in_place_of(self, first: "Policy") -> Self:
        """This policy, for an answer that replaces one under `first`. The action is never the weaker one."""
        is_stricter = not self.shadow and is_stronger(self.action, first.action)
        return replace(
            self,
            action=self.action if is_stricter else first.action,
            ceiling=min(self.ceiling, first.ceiling),
            shadow=first.shadow,
            sample=first.sample,
            reprompt=first.reprompt,
            escalate_model=first.escalate_model,
        )

    def with_options(self, options: RequestOptions) -> Self:
        """This policy with a request's options applied. Raises `PolicyError` for any that is not allowed."""
        for name in self.locked:
            if getattr(options, name) is not None:
                raise PolicyError(f"The operator does not allow comeagain.{name} in requests.")
        policy = replace(self, action=self._action(options.action), reprompt=self._reprompt(options.reprompt))
        if options.action in ("warn", "block"):
            # A client that asks for an action relies on it.
            policy = replace(policy, shadow=False, sample=1.0 if options.action == "block" else self.sample)
        if options.threshold is None:
            return policy
        if self.allow_loosening:
            return replace(policy, threshold=options.threshold)
        if options.threshold > (limit := self.limit((self.calibration or self.detector).threshold)):
            raise PolicyError(f"comeagain.threshold may not be above the operator's {limit:g}.")
        return replace(policy, ceiling=options.threshold)

    def _action(self, wanted: Action | None) -> Action:
        if wanted and is_stronger(self.action, wanted) and not self.allow_loosening:
            raise PolicyError(f"comeagain.action may not be weaker than the operator's {self.action!r}.")
        return wanted or self.action

    def _reprompt(self, wanted: RepromptMode | bool | None) -> RepromptMode:
        """The reprompt mode for a request, which may not cost more backend calls than the operator allows."""
        if wanted is None or (wanted is True and self.reprompt != "off"):
            return self.reprompt
        mode = "always" if wanted is True else wanted or "off"
        if mode not in ("off", self.reprompt) and not self.allow_loosening:
            raise PolicyError(f"comeagain.reprompt may be 'off', or the operator's {self.reprompt!r}.")
        return mode
