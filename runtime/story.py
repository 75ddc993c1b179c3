"""Gathers the data for a request's story, the step-by-step account that the page's Ask tab shows."""

import asyncio
import logging

from ..engine.errors import ComeAgainError
from ..engine.reprompt.pauses import Linguistics, Paused
from ..engine.reprompt.stage import MAX_MESSAGE
from ..engine.reprompt.worker import Measure, Pause
from ..engine.story import Journey, Story, tell
from .exchange import Exchange
from .guard import Guard
from .policies import Caller

log = logging.getLogger("comeagain")


async def story_of(guard: Guard, exchange: Exchange, caller: Caller) -> Story:
    """Returns the story of the first answer to finish. In shadow mode, this runs the deferred checks."""
    pipeline, requested = exchange.pipeline, exchange.backend.name
    await pipeline.check_deferred()
    attempt, delivery = pipeline.concluded[0]
    replaced = pipeline.flagged_first if delivery.swapped else None
    first_model = replaced.draft.model if replaced and replaced.draft else pipeline.model
    operators = caller.policies.of(requested, caller.team, first_model)
    linguistics, paused = None, None
    # Where the operator has reprompting off, a request must not load its models.
    if guard.plan.can_reprompt and operators.reprompt != "off":
        linguistics, paused = await _measure(guard, pipeline.turn.prompt.question)
    prompt, policy = pipeline.turn.prompt, pipeline.policy
    return tell(Journey(prompt, policy, attempt, delivery, replaced, operators.expose, linguistics, paused))


async def _measure(guard: Guard, question: str) -> tuple[Linguistics | None, Paused | None]:
    """Returns the question's linguistic scores and pauses.

    On failure both are None, and nothing is raised.
    """
    if not question.strip() or len(question) > MAX_MESSAGE:
        return None, None
    try:
        async with asyncio.timeout(guard.settings.reprompt_deadline):
            return await guard.work(Measure(question)), await guard.work(Pause(question))
    except (ComeAgainError, TimeoutError) as error:
        log.warning("A question could not be scored: %s", type(error).__name__)
        return None, None
