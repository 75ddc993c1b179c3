"""Start-up: decides which features are on, and starts the child processes that they need."""

import asyncio
import json
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from ..engine.calibration import scope
from ..engine.detect import TokenDetector
from ..engine.errors import BackendError, ComeAgainError, MissingExtra, is_installed, require_extra
from ..engine.policy import Policy, RepromptMode
from ..engine.reprompt.pauses import reads_pause
from ..engine.text import bare_name
from . import evaluator, evidence, model_service, reprompt, retrieval
from .backend import Connections
from .children import Child
from .exams import Examinee, Exams, describe_all, state_folder
from .local_models import LOCAL_MODELS
from .logs import log_as_json
from .policies import Policies
from .settings import DEFAULT_MODEL, Settings
from .upstream import served_names

BACKEND_CHILD, MODELS_CHILD = "embedded backend", "model process"
_PROBE_SECONDS = 5


@dataclass
class Plan:
    """What start-up found and decided. Each worker builds its `Guard` from a copy."""

    given: Settings
    own_stages: Collection[str] = ()
    """The stages that the caller supplied, which need none of our models or extras."""
    upstream: str | None = None
    """The backend's URL. None if none is set and the embedded backend cannot run."""
    models: str = ""
    """The address of the model service."""
    folder: Path | None = None
    served: list[str] = field(default_factory=list)
    """The backend's model names. Empty if it was not asked, or did not answer."""
    can_reprompt: bool = False
    default_reprompt: RepromptMode | None = None
    notes: list[str] = field(default_factory=list)
    evaluator_detector: TokenDetector | None = None
    """The evaluator's detector as read at start-up, so that a restarted worker gets the same one."""
    judges: list[Examinee] = field(default_factory=list)
    gives_exams: bool = False
    """True for a server, which examines judges. The library and other commands only read stored grades."""

    def complete(self, settings: Settings) -> Settings:
        """Returns `settings` with the backend, model and reprompt mode that start-up chose filled in."""
        mode = settings.reprompt or self.default_reprompt
        model = settings.model or (None if self.given.upstream else DEFAULT_MODEL)
        return settings.model_copy(update={"upstream": self.upstream, "reprompt": mode, "model": model})

    def require_stages(self, settings: Settings, policies: Policies) -> None:
        """Raises if a stage in use lacks its extra or its files."""
        for stage in stages_in_use(self, policies):
            if stage == "retrieval" or not settings.model_service:
                LOCAL_MODELS[stage].check_extras(settings)

    def require_thresholds(self, policies: Policies) -> None:
        """Raises if any `block` policy would use a threshold that was chosen for another model."""
        for team in policies.teams:
            for model in (*self.served, *policies.models):
                policy = policies.of(model, team)
                writers = [(model, policy)]
                if policy.escalate_model:
                    writers.append((policy.escalate_model, policies.escalated(model, team)))
                for answering, own in writers:
                    if own.blocks_blindly(answering):
                        raise ComeAgainError(
                            f"The detector was not fitted on {answering}, so block needs an explicit "
                            "--threshold. Or fit one with `comeagain calibrate`, and name it with --detector."
                        )


@contextmanager
def launched(
    settings: Settings, serving: bool = False, given: Collection[str] = (), backend_now: bool = False
) -> Iterator[Plan]:
    """Checks the settings, sets up the child processes, and yields the `Plan`.

    Bad settings and missing extras are reported before any model loads. When `serving`, models load now, and
    otherwise at first use. `given` names the stages that the caller supplies.
    """
    plan = Plan(settings, given, settings.upstream)
    policies = Policies(settings)
    plan.can_reprompt = "reprompt" not in given and _can_reprompt(settings, policies)
    plan.require_stages(settings, policies)
    if serving and settings.evaluator_detector and "evaluator" not in given:
        plan.evaluator_detector = evaluator.detector_of(settings)
    with ExitStack() as running:
        plan.folder = folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="comeagain-")))
        backend_now = backend_now or serving
        if settings.upstream is None and (backend_now or is_installed("torch", "transformers")):
            plan.upstream, backend = embedded_child(settings, folder)
            running.enter_context(closing(backend))
            if backend_now:
                backend.start()
        # On a thread, since the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            if serving:
                thread.submit(asyncio.run, _survey(plan, policies)).result()
            if serving or os.path.isdir(state_folder()):
                thread.submit(asyncio.run, _find_judges(plan, serving)).result()
        stages = stages_in_use(plan, Policies(plan.complete(settings)))
        plan.models = settings.model_service or str(folder / "models")
        if not settings.model_service:
            models = running.enter_context(
                closing(_model_process(settings, plan.models, stages if serving else []))
            )
            if serving and stages:
                models.start()
        if serving:
            plan.notes += _describe(plan, stages)
        yield plan


async def serve_models(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Runs the model service until SIGTERM or SIGINT.

    Evidence is on by default, since any request may need it.
    """
    if not settings.model_service_key and listener.getsockname()[0] not in ("127.0.0.1", "::1"):
        raise ComeAgainError("Other machines can reach this address, so set --model-service-key.")
    require_extra("The model service", "evidence", "torch", "transformers")
    settings = settings.model_copy(update={"model_service": None, "evidence": settings.evidence or "always"})
    policies = Policies(settings)
    plan = Plan(settings, can_reprompt=_can_reprompt(settings, policies))
    plan.require_stages(settings, policies)
    log_as_json()
    runner, stopped = (
        await model_service.serve(settings, listener, stages_in_use(plan, policies)),
        asyncio.Event(),
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    on_ready()
    await stopped.wait()
    await runner.cleanup()


def choose_model(settings: Settings, served: list[str]) -> str:
    if settings.model and served and bare_name(settings.model) not in map(bare_name, served):
        raise ComeAgainError(
            f"The backend has no model {settings.model!r}. It serves {', '.join(served[:10])}."
        )
    if not (settings.model or served):
        raise ComeAgainError("The backend lists no models. Name one with --model.")
    return settings.model or served[0]


def stages_in_use(plan: Plan, policies: Policies) -> list[str]:
    given = plan.own_stages
    verifies = "evidence" not in given and any(
        policy.evidence not in (None, "off") for policy in policies.all
    )
    used = {
        "evidence": verifies,
        "retrieval": verifies and retrieval.has_source(plan.given),
        "self_check": "self_check" not in given
        and any(policy.self_check != "off" for policy in policies.all),
        "reprompt": plan.can_reprompt and any(policy.reprompt != "off" for policy in policies.all),
        "evaluator": "evaluator" not in given and plan.given.evaluator is not None,
    }
    return [stage for stage, on in used.items() if on]


def _can_reprompt(settings: Settings, policies: Policies) -> bool:
    """Whether reprompting has its models. Raises if their extra is missing and a setting asks for them."""
    try:
        if not settings.model_service:
            reprompt.check_extras(settings)
    except MissingExtra:
        if reprompt.needs_models(settings) and any(policy.reprompt != "off" for policy in policies.all):
            raise
        return False
    return True


def embedded_child(settings: Settings, folder: Path) -> tuple[str, Child]:
    """Returns the embedded backend's URL and its child process, which starts at first use."""
    require_extra("Serving a model without --upstream", "models", "torch", "transformers")
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    command = [
        "comeagain.models.embedded",
        "--child",
        "--device",
        settings.device,
        "--",
        settings.model or DEFAULT_MODEL,
    ]
    return f"http://127.0.0.1:{listener.getsockname()[1]}", Child(BACKEND_CHILD, listener, command, folder)


def _model_process(settings: Settings, path: str, stages: list[str]) -> Child:
    def plain(value: Any) -> str:
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    values = settings.model_dump(exclude_unset=True, exclude={"model_service_key"}, warnings=False)
    given = json.dumps({"settings": values, "stages": stages}, default=plain).encode() + b"\n"
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=1024)  # pyright: ignore[reportArgumentType]
    return Child(MODELS_CHILD, listener, ["comeagain.runtime.model_service"], Path(path).parent, given)


async def _survey(plan: Plan, policies: Policies) -> None:
    """Records what the backend serves, and turns reprompting on for an embedded or pause-tuned model."""
    given, policy, tuned = plan.given, policies.of(""), False
    connections = Connections(plan.complete(given).model_copy(update={"timeout": _PROBE_SECONDS}))
    try:
        plan.served = await served_names(connections.upstreams.general)
        name = choose_model(given, plan.served) if plan.served else ""
        serves = ", ".join(plan.served[:5]) or "no listed model"
        plan.notes.append(f"Backend: {given.upstream or 'embedded'}, serving {serves}.")
        tuned = given.reprompt is None and await reads_pause(connections.model(name))
    except BackendError as error:
        plan.notes.append(f"Warning: {error} Starting anyway: /readyz reports when it answers.")
    finally:
        await connections.upstreams.aclose()
    if given.reprompt or given.escalate_model:
        why = "as set"
    elif not (tuned or given.upstream is None):
        why = "since it spends tokens, and the backend is not known to be tuned for pauses"
    else:
        plan.default_reprompt = "on-flag"
        why = "since the backend is tuned for pauses" if tuned else "since the backend is embedded"
    plan.notes.append(f"Reprompting: {plan.default_reprompt or policy.reprompt}, {why}.")


async def _find_judges(plan: Plan, serving: bool) -> None:
    policies = Policies(plan.complete(plan.given))
    connections = Connections(policies.settings.model_copy(update={"timeout": _PROBE_SECONDS}))
    exams = Exams(connections, policies, plan.folder)
    try:
        plan.judges, plan.gives_exams = await exams.candidates(only_remembered=not serving), serving
    finally:
        await connections.upstreams.aclose()
    if serving:
        plan.notes += describe_all(exams, plan.judges, policies)


def _describe(plan: Plan, stages: list[str]) -> Iterator[str]:
    settings = plan.complete(plan.given)
    policies = Policies(settings)
    if "reprompt" in stages:
        yield from (f"  {line}" for line in reprompt.describe(settings))
    elif "reprompt" not in plan.own_stages and any(policy.reprompt != "off" for policy in policies.all):
        yield f"  Questions are restated, with no paraphrases or pauses. {MissingExtra('That', 'reprompt')}"
    for model in plan.served[:5] or ["any model"]:
        policy = policies.of(model)
        yield f"Detector for {model}: {policy.detector.name}. {_summary(policy)}"
        if not policy.detector.fitted_on(model):
            yield "  Scores rank this model's answers, and are not probabilities. See `comeagain calibrate`."
    for team in policies.teams[1:]:
        yield f"Team {team}. {_summary(policies.of('', team))}"
    if mode := policies.of("").evidence:
        yield f"Evidence: {mode}, {'as set' if settings.evidence else 'since a source or grounded is set'}."
    elif not (evidence.has_checker(settings) or "evidence" in plan.own_stages):
        yield f"Evidence: not checked. {MissingExtra('The checker', 'evidence')}"
    else:
        yield "Evidence: for requests that may hold some, in a context, a message or a tool result."
    for stage in ("evidence", "retrieval", "self_check"):
        if stage in stages:
            yield from (f"  {line}" for line in LOCAL_MODELS[stage].describe(settings))
    yield from evaluator.describe(settings)


def _summary(policy: Policy) -> str:
    threshold = "the classifier's own threshold" if policy.threshold is None else f"{policy.threshold:g}"
    summary = f"Action: {policy.action}{' in shadow' if policy.shadow else ''}, from {threshold}."
    if promise := getattr(policy.detector, "made", {}).get("promise"):
        summary += " " + scope(str(promise), policy.detector.calibration, policy.setup, policy.threshold)
    return summary
