"""The OpenAI Agents SDK and LangGraph on a tool loop, reading verdicts as docs/clients.md says."""

import json
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from comeagain import Settings
from comeagain.engine.policy import REPLACEMENT
from support.agents import Witness, in_turn
from support.backend import MODEL, scripted_backend
from support.exchanges import whole_and_streamed
from support.manual import snippet
from support.proxy import serving

pytestmark = pytest.mark.anyio

RULES, QUESTION = "You look after orders.", "Where is the order of ada@example.org?"
FIND, TRACK = ("find_order", {"email": "ada@example.org"}), ("track", {"order": "AB-7741"})
RIGHT, WRONG = "It is in Leeds.", "It is in Zorblat."


@pytest.fixture(scope="module", autouse=True)
def no_tracing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "true")
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("LANGSMITH_TRACING_V2", "false")
        yield


@pytest.fixture(scope="module")
def served():
    with scripted_backend() as backend:
        keys = {action: {"key": action, "action": action} for action in ("flag", "block")}
        given = {"evidence": "always", "reprompt": "off", "replacement_json": {"place": "unknown"}}
        settings = Settings(upstream=backend.url, store=":memory:", keys=keys, **given)
        witness = Witness()
        with serving(settings, verifier=witness) as proxy:
            yield backend, witness, f"{proxy.url}/v1"


@dataclass
class Run:
    output: object = None
    deltas: str = ""
    verdicts: list = field(default_factory=list)
    calls: list = field(default_factory=list)

    def tools(self):
        def find_order(email: str) -> str:
            """Finds a customer's order."""
            self.calls.append(email)
            return "AB-7741"

        def track(order: str) -> str:
            """Says where an order is."""
            self.calls.append(order)
            return "Leeds"

        return [find_order, track]


def from_manual(heading, name):
    names = {}
    exec(snippet("clients.md", heading, "python"), names)
    return names[name]


async def agents_sdk(url, key, api, stream, output_type=None):
    import agents
    from openai import AsyncOpenAI

    run, kind = Run(), agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    async with AsyncOpenAI(base_url=url, api_key=key) as client:
        tools = list(map(agents.function_tool, run.tools()))
        agent = agents.Agent(
            "Orders", instructions=RULES, tools=tools, model=kind(MODEL, client), output_type=output_type
        )
        hooks = from_manual("OpenAI Agents SDK", "Verdicts")(client)
        options = {"hooks": hooks, "auto_previous_response_id": api == "chained"}
        options["run_config"] = agents.RunConfig(tracing_disabled=True)
        if stream:
            result = agents.Runner.run_streamed(agent, QUESTION, **options)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    run.deltas += event.data.delta
        else:
            result = await agents.Runner.run(agent, QUESTION, **options)
    run.output, run.verdicts = result.final_output, hooks.steps
    return run


async def langgraph(url, key, api, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    run, options = Run(), {"use_responses_api": api != "chat", "use_previous_response_id": api == "chained"}
    llm = ChatOpenAI(base_url=url, api_key=key, model=MODEL, **options)
    middleware = [from_manual("LangGraph", "collecting")(run.verdicts, llm)]
    agent = create_agent(llm, run.tools(), system_prompt=RULES, middleware=middleware)
    modes = ["values", "messages"] if stream else ["values"]
    for mode, value in agent.stream({"messages": [QUESTION]}, stream_mode=modes):
        if mode == "values":
            run.output = value["messages"][-1].text
        elif value[1]["langgraph_node"] == "model":
            run.deltas += value[0].text
    return run


every_framework = pytest.mark.parametrize("framework", [agents_sdk, langgraph])
every_route = pytest.mark.parametrize("api", ["chat", "responses", "chained"])


async def play(served, framework, key, api, stream, *steps, **options):
    """Also checks that the backend got one request a step, in the form that was meant."""
    backend, _, url = served
    backend.reset()
    backend.script = in_turn(*steps)
    run = await framework(url, key, api, stream, **options)
    assert [bool(body.get("stream")) for body in backend.bodies] == [stream] * len(steps)
    assert ("messages" in backend.bodies[-1]) == (api == "chat")
    assert bool(backend.bodies[-1].get("previous_response_id")) == (api == "chained")
    return run


@every_framework
@every_route
@whole_and_streamed
@pytest.mark.parametrize(("key", "answer"), [("block", RIGHT), ("flag", WRONG)])
async def test_each_step_has_a_verdict_and_the_last_rests_on_all(served, framework, api, stream, key, answer):
    run = await play(served, framework, key, api, stream, FIND, TRACK, answer)
    assert (run.output, run.calls) == (answer, ["ada@example.org", "AB-7741"])
    assert [verdict["flagged"] for verdict in run.verdicts] == [False, False, answer == WRONG]
    witness = served[1]
    assert witness.saw == [RULES, QUESTION, "find_order", "AB-7741", "track", "Leeds"]
    assert not witness.prompts[-1].continues


@every_framework
@every_route
@whole_and_streamed
@pytest.mark.parametrize("last", [WRONG, ("track", {"order": "Zorblat"})], ids=["answer", "call"])
async def test_a_block_is_shown_once_and_ends_the_loop(served, framework, api, stream, last):
    run = await play(served, framework, "block", api, stream, FIND, last)
    assert (run.output, run.deltas) == (REPLACEMENT, REPLACEMENT if stream else "")
    assert run.calls == ["ada@example.org"]
    assert [verdict["released"] for verdict in run.verdicts] == [None, 0]


@every_framework
@every_route
async def test_a_stream_that_is_blocked_midway_keeps_what_was_shown(served, framework, api):
    run = await play(served, framework, "block", api, True, FIND, f"It has shipped. {WRONG}")
    assert run.output == run.deltas == f"It has shipped.\n\n{REPLACEMENT}"


@every_route
@whole_and_streamed
async def test_an_agent_with_an_output_type_gets_the_json_replacement(served, api, stream):
    class Answer(BaseModel):
        place: str

    steps = FIND, json.dumps({"place": "Zorblat"})
    run = await play(served, agents_sdk, "block", api, stream, *steps, output_type=Answer)
    assert run.output == Answer(place="unknown")
