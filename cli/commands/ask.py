"""`comeagain ask`: asks one question and prints each stage's work, as the web page's Ask tab does."""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...runtime.settings import Settings
from ..flags import with_settings

if TYPE_CHECKING:
    from ...engine.story import Story

_SETTINGS = (
    "upstream",
    "upstream_key",
    "model",
    "reprompt",
    "evidence",
    "index",
    "action",
    "detector",
    "threshold",
)


@with_settings(*_SETTINGS)
def command(
    settings: Settings,
    question: Annotated[str, typer.Argument(help="What to ask.")],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    context: Annotated[list[str] | None, typer.Option(help="A passage to check the answer against.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2)] = 0.0,
    max_tokens: Annotated[int, typer.Option(min=1)] = 256,
    details: Annotated[bool, typer.Option("--details", help="Also print what each figure means.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole response as JSON.")] = False,
) -> None:
    """Ask one question, and print the answer, the verdict and the way that the request took."""
    from ...runtime.dialects import codec
    from ..story import print_story

    if not question.strip():
        raise typer.BadParameter("The question is empty.")
    preamble = [{"role": "system", "content": system}] if system else []
    body = {
        "messages": [*preamble, {"role": "user", "content": question}],
        "temperature": temperature,
        "max_tokens": max_tokens,
        "comeagain": {"context": context} if context else None,
    }
    response, story = asyncio.run(_ask(settings, body))
    if as_json:
        print(codec.encode(response | {"story": story}).decode())
    else:
        print_story(question, story, response["choices"][0].get("finish_reason"), details)


async def _ask(settings: Settings, body: dict[str, Any]) -> tuple[dict[str, Any], "Story"]:
    """Run one chat request through the pipeline. Return the response and its step-by-step account."""
    from ...runtime.dialects import Chat
    from ...runtime.guard import Guard
    from ...runtime.launch import launched
    from ...runtime.policies import Caller
    from ...runtime.story import story_of

    # The operator is asking, so run every check and show the full verdict.
    settings = settings.model_copy(update={"expose": "full", "shadow": False, "sample": 1.0, "keys": {}})
    with launched(settings, serving=True) as plan:
        async with Guard(settings, plan=plan) as guard:
            caller = Caller(guard.policies)
            body = body | {"model": await guard.model_name()}
            exchange = guard.exchanges.open(Chat, body, caller, is_ours=True)
            response = await exchange.whole()
            return response, await story_of(guard, exchange, caller)
