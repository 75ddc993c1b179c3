"""Turns a request into an `Exchange`: reads its options, resolves its policy and builds its pipeline."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..engine.checks import Stages
from ..engine.delivery import Delivery
from ..engine.pipeline import Pipeline, Shape
from ..engine.policy import Policy, PolicyError, RequestOptions, is_stronger, passages_of
from ..engine.prompt import Prompt
from ..engine.stages import Turn
from . import model_service
from .backend import Connections, ServedBackend
from .dialects import Dialect, Responses, codec
from .dialects.base import show_verdict, with_answer_of
from .dialects.codec import Json
from .errors import ApiError
from .policies import Caller

OPTIONS_KEY = "comeagain"


@dataclass(slots=True)
class Exchange:
    """One request of a guarded API, ready to run."""

    dialect: Dialect
    backend: ServedBackend
    pipeline: Pipeline

    @property
    def usage(self) -> Json:
        """The token counts of the answer that was delivered. Empty if the backend gave none."""
        swapped = [delivery.swapped for _, delivery in self.pipeline.concluded if delivery.swapped]
        drafts, stream = swapped or self.backend.drafts, self.backend.stream
        usage = drafts[0].response.get("usage") if drafts else stream and stream.usage
        return usage if isinstance(usage, dict) else {}

    async def whole(self) -> Json:
        """Runs the pipeline, and returns the whole response for the client."""
        deliveries = [
            each async for batch in self.pipeline.run() for each in batch if isinstance(each, Delivery)
        ]
        response, swapped = self.backend.drafts[0].response, deliveries[0].swapped
        response = with_answer_of(response, swapped.response) if swapped else response
        self.dialect.write(response, deliveries)
        show_verdict(response, max(deliveries, key=lambda delivery: delivery.risk))
        return self.dialect.for_client(response)


@dataclass(frozen=True)
class Exchanges:
    """Builds an `Exchange` for each request, from a worker's connections and stages."""

    connections: Connections
    stages: Stages

    def open(
        self,
        kind: type[Dialect],
        body: Json,
        caller: Caller,
        earlier: Prompt | None = None,
        is_ours: bool = False,
    ) -> Exchange:
        """Builds the exchange for a client's request, or raises an `ApiError` if its policy forbids it.

        `earlier` holds the turns behind a Responses request's `previous_response_id`, if they are known.
        """
        options, dialect, prompt = read_request(kind, body, caller)
        if earlier and isinstance(dialect, Responses):
            prompt = dialect.after(earlier, prompt)
        policies = RequestPolicies(caller, dialect, options)
        if dialect.streamed and policies.requested and options and options.action == "block":
            # Once a stream has begun, it is too late for an error status.
            require_threshold(policies.expected, policies.operators, policies.requested)
        return self.assemble(dialect, prompt, policies.expected, caller, is_ours, policies)

    def assemble(
        self,
        dialect: Dialect,
        prompt: Prompt,
        policy: Policy,
        caller: Caller,
        is_ours: bool = False,
        policies: "RequestPolicies | None" = None,
    ) -> Exchange:
        """Builds an exchange from a prompt and a policy. `is_ours` says that no client wrote the request."""
        model_service.requester.set(model_service.Requester(caller.owner))
        backend = ServedBackend(self.connections, dialect, prompt, policy, caller, is_ours)
        turn = Turn(
            prompt,
            backend,
            caller.owner,
            policy.grounding,
            policy.max_extra_tokens,
            is_stored=dialect.is_stored,
        )
        can_stop_early = dialect.streamed and dialect.can_stop_early
        if policy.reprompt == "off" and not caller.policies.models:
            shape = Shape(dialect.streamed, can_stop_early)
        else:
            shape = Shape(dialect.streamed, can_stop_early, dialect.ends_with_question(), dialect.obstacle())
        return Exchange(dialect, backend, Pipeline(self.stages, policy, turn, shape, policies))


class RequestPolicies:
    """The `ModelPolicies` of one request: the operator's, with the request's options applied."""

    def __init__(self, caller: Caller, dialect: Dialect, options: RequestOptions | None) -> None:
        self._policies = caller.policies
        self._team = caller.team
        self._dialect = dialect
        self._options = options
        self.requested = codec.model_named_in(dialect.body)
        self.operators = caller.policies.of(self.requested, caller.team)
        self.expected = _policy_under(self.operators, options, dialect)
        """The policy if the requested model is the one that answers."""

    def answered_by(self, model: str) -> Policy:
        operators = self._policies.of(self.requested, self._team, model)
        is_expected = operators is self.operators
        policy = self.expected if is_expected else _policy_under(operators, self._options, self._dialect)
        require_threshold(policy, operators, model)
        return policy

    def escalated(self, first: Policy, asked: str, answering: str) -> Policy:
        # The table that named the stronger model is the request's, or that of the model behind its alias.
        is_requested = self._policies.of(self.requested, self._team, asked) is self.operators
        operators = self._policies.escalated(self.requested if is_requested else asked, self._team)
        behind_alias = self._policies.of(first.escalate_model or "", self._team, answering)
        if is_stronger(behind_alias.action, operators.action):
            operators = behind_alias.in_place_of(operators)
        policy = operators
        # An option that the first model's policy allowed may be too loose here. The operator's policy then
        # applies.
        with suppress(ApiError):
            policy = with_options(operators, self._options)
        policy = _policy_under(policy.in_place_of(first), None, self._dialect)
        require_threshold(policy, operators, answering)
        return policy


def read_request(
    kind: type[Dialect], body: Json, caller: Caller
) -> tuple[RequestOptions | None, Dialect, Prompt]:
    """Takes our options and earlier notices out of `body`, and returns its options, dialect and prompt."""
    try:
        given = body.pop(OPTIONS_KEY, None)
        options = None if given is None else msgspec.convert(given, RequestOptions)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ApiError(400, f"Bad {OPTIONS_KEY} option: {error}", "invalid_option", OPTIONS_KEY) from None
    dialect = kind(body)
    dialect.clean_history(caller.policies.notices)
    return options, dialect, dialect.prompt(passages_of(options.context) if options else ())


def with_options(policy: Policy, options: RequestOptions | None) -> Policy:
    try:
        return policy.with_options(options) if options else policy
    except PolicyError as error:
        raise ApiError(400, str(error), code="option_not_allowed", param=OPTIONS_KEY) from None


def _policy_under(operators: Policy, options: RequestOptions | None, dialect: Dialect) -> Policy:
    policy = with_options(operators, options)
    if not policy.shadow and (option := dialect.unguardable_option(policy.action)):
        message = f"Answers to this model are checked before they are sent, which {option} would prevent."
        raise ApiError(400, message, code="unguardable_option", param=option)
    return policy


def require_threshold(policy: Policy, operators: Policy, model: str) -> None:
    """Raises if `block` would use a threshold that was not chosen for this model."""
    if policy.blocks_blindly(model):
        needed = "the operator to set a threshold" if operators.withholds else "comeagain.threshold"
        message = f"The detector was not fitted on this model, so block needs {needed}."
        raise ApiError(500 if operators.withholds else 400, message, code="threshold_needed")
