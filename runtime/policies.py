"""Identifies the caller and resolves its policy, from the general, model and key settings in turn."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from ..engine.detect import TokenDetector, load_detector
from ..engine.errors import ComeAgainError
from ..engine.policy import NOTICE, Exposure, Grounding, Policy, is_stronger
from ..engine.record import Record
from ..engine.text import bare_name
from .errors import CREDENTIALS, ApiError, Headers
from .evidence import checker_name
from .settings import PolicySettings, Settings


@dataclass(slots=True)
class Caller:
    """Who sent a request: the owner of its records, its team and its role."""

    policies: "Policies"
    """The policies in force when the request began."""
    owner: str = ""
    """The owner of the caller's records: the key's digest, or `team:NAME` for a named key.

    Using the name lets a team replace its key and keep its records.
    """
    digest: str = ""
    team: str = ""
    is_reviewer: bool = False
    headers: Headers = field(default_factory=list)
    """The headers that may be forwarded to the backend. They exclude the proxy's own keys."""

    def require_client(self) -> None:
        if self.is_reviewer:
            raise ApiError(
                403, "A reviewer's key reads and labels records. It cannot call a model.", code="reviewer_key"
            )

    def exposure(self, record: Record) -> Exposure:
        """Returns how much of a stored record's verdict this caller may see."""
        if self.is_reviewer:
            return "full"
        return self.policies.of_answer(record.requested, self.team, record.model).expose


class Policies:
    """The API keys and the resolved policy of every model and team.

    It is immutable: a reload builds a new one, and requests in progress keep the old one.
    """

    def __init__(self, settings: Settings) -> None:
        self._detectors: dict[str, TokenDetector] = {}
        self.settings = settings
        self._teams = {_digest(key.get_secret_value().encode()): "" for key in settings.api_keys}
        self._teams |= {
            _digest(table.key.get_secret_value().encode()): name for name, table in settings.keys.items()
        }
        self.models = {bare_name(name): table for name, table in settings.models.items()}
        self.teams = ["", *(name for name, table in settings.keys.items() if table.role == "client")]
        self._resolved = {
            (model, team): self._build(
                _overrides(self.models.get(model or "")) | _overrides(settings.keys.get(team))
            )
            for model in (None, *self.models)
            for team in ("", *settings.keys)
        }
        self._escalated = {
            (model, team): self._build_escalated(model, team, policy)
            for (model, team), policy in self._resolved.items()
            if policy.escalate_model
        }
        self.all = [*self._resolved.values(), *self._escalated.values()]
        self.has_keys = bool(self._teams)
        self.any_blocks = any(policy.withholds for policy in self.all)
        notices = [policy.notice for policy in self.all]
        texts = (text for each in notices for text in ([each] if isinstance(each, str) else each.values()))
        self.notices = tuple({NOTICE, *filter(str.strip, texts)})

    def of(self, model: str, team: str = "", answered: str = "") -> Policy:
        """Returns the policy for a requested model and a team.

        The policy of the model that `answered` applies instead if the requested name has no table, or a
        weaker action. So an alias cannot bypass it.
        """
        team = team if team in self.settings.keys else ""
        named, own = (
            self._resolved.get((bare_name(model), team)),
            self._resolved.get((bare_name(answered), team)),
        )
        if own and (named is None or is_stronger(own.action, named.action)):
            return own
        return named or self._resolved[None, team]

    def escalated(self, model: str, team: str = "") -> Policy:
        """Returns the policy for an answer by the `escalate_model` that `model`'s policy names."""
        team = team if team in self.settings.keys else ""
        table = bare_name(model) if bare_name(model) in self.models else None
        return self._escalated.get((table, team)) or self.of(model, team)

    def of_answer(self, requested: str, team: str, model: str) -> Policy:
        """Returns the policy for a stored answer by `model`. `requested` is empty if it was that model."""
        policy = self.of(requested or model, team, model)
        stronger = self.of(requested, team).escalate_model
        if requested and stronger and bare_name(stronger) == bare_name(model) and not policy.shadow:
            return self.escalated(requested, team)
        return policy

    def caller(self, headers: Headers) -> Caller:
        """Identifies the caller from its headers, or raises a 401.

        It compares digests, so timing reveals nothing about a key.
        """
        keys = {name: _key_in(name, value) for name, value in headers if name in CREDENTIALS}
        if not self.has_keys:
            digest = _digest(b"\n".join(sorted(set(keys.values()) - {b""})))
            return Caller(self, digest, digest, headers=headers)
        ours = {name: digest for name, key in keys.items() if (digest := _digest(key)) in self._teams}
        if not ours:
            problem = (
                "The API key is not valid."
                if any(keys.values())
                else "Send an API key: Authorization: Bearer KEY."
            )
            raise ApiError(401, problem, code="invalid_api_key")
        digest = ours.get(b"authorization") or next(iter(ours.values()))
        team = self._teams[digest]
        reviews = bool(team) and self.settings.keys[team].role == "reviewer"
        onward = [header for header in headers if header[0] not in ours and header[0] != b"authorization"]
        return Caller(self, f"team:{team}" if team else digest, digest, team, reviews, onward)

    def _build_escalated(self, model: str | None, team: str, first: Policy) -> Policy:
        """Builds the policy for an escalated answer, layering the stronger model's table over the first's.

        The first model's detector and threshold are dropped, since they do not fit another model.
        """
        inherited = _overrides(self.models.get(model or ""))
        inherited.pop("detector", None)
        inherited.pop("threshold", None)
        own = _overrides(self.models.get(bare_name(first.escalate_model or "")))
        layers = inherited | own | _overrides(self.settings.keys.get(team))
        return self._build(layers | {"sample": 1.0}).in_place_of(first)

    def _build(self, overrides: dict[str, Any]) -> Policy:
        own = self.settings.model_copy(update=overrides)
        if own.detector not in self._detectors:
            self._detectors[own.detector] = load_detector(own.detector)
        if own.sample < 1 and own.action == "block" and not own.shadow:
            raise ComeAgainError(
                "With a sample below 1, block would pass unchecked answers. Add shadow, or drop sample."
            )
        if own.grounded and own.evidence == "off":
            raise ComeAgainError("grounded needs the evidence check, which is set to off.")
        detector = self._detectors[own.detector]
        has_source = own.index or own.searxng_url or own.brave_key
        return Policy(
            detector=detector,
            reprompt=own.reprompt or ("on-flag" if own.escalate_model else "off"),
            evidence=own.evidence or ("always" if has_source or own.grounded else None),
            grounding=Grounding(frozenset(own.trusted), own.grounded, own.index and str(own.index)),
            judge="off" if own.judge == "auto" and _is_fitted_without_judge(detector) else own.judge,
            checker=checker_name(own),
            locked=tuple(own.locked),
            **{name: getattr(own, name) for name in _AS_SET},
        )


_AS_SET = (
    "action",
    "threshold",
    "fail_closed",
    "shadow",
    "sample",
    "expose",
    "hold",
    "stream_reasoning",
    "notice",
    "replacement",
    "replacement_json",
    "escalate_model",
    "max_extra_tokens",
    "self_check",
    "allow_loosening",
    "trust_context",
)


def _is_fitted_without_judge(detector: TokenDetector) -> bool:
    """Whether the detector was fitted with no judge, so that adding one would break its guarantees."""
    calibration = detector.calibration
    return not calibration.needs_judge if calibration else "promise" in detector.made


def _overrides(table: PolicySettings | None) -> dict[str, Any]:
    return table.overrides if table else {}


def _key_in(header: bytes, value: bytes) -> bytes:
    scheme, _, key = value.partition(b" ")
    return (key if header == b"authorization" and scheme.lower() == b"bearer" else value).strip()


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32] if key else ""
