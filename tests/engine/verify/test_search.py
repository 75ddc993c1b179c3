import asyncio

import pytest

from comeagain.engine.policy import Grounding
from comeagain.engine.prompt import Message, Passage, Prompt
from comeagain.engine.stages import Turn
from comeagain.engine.verify.search import Search, SearchQuery, SourceError

pytestmark = pytest.mark.anyio


class Source:
    def __init__(self, name, seconds=0, error=None):
        self.name, self.seconds, self.error, self.asked = name, seconds, error, []

    async def search(self, query, seconds):
        self.asked.append(query.question)
        await asyncio.sleep(self.seconds)
        if self.error:
            raise self.error
        return [Passage("It sank.", self.name)]


def turn(**grounding):
    return Turn(Prompt.of("When?"), None, grounding=Grounding(index="folder", **grounding))


def test_a_query_holds_the_last_turns_as_plain_text():
    said = {"system": "Be kind.", "user": "What is Starter?", "assistant": "A plan."}
    messages = [*map(Message, said, said.values()), Message("user", "And\nPro\ud800"), Message("tool", "{}")]
    assert SearchQuery.of(Prompt(tuple(messages))) == SearchQuery(
        "And Pro?", ("What is Starter?",), "A plan."
    )


async def test_a_source_that_fails_or_hangs_is_named_and_the_others_count():
    search = Search([Source("Slow", seconds=60), Source("Odd", error=SourceError("broke"))], Source)
    assert await search.open()(turn(), 0.5) == (
        [Passage("It sank.", "folder")],
        ["Slow did not answer in time.", "Odd broke."],
    )


async def test_a_turn_asks_once_and_a_claim_never_goes_to_the_web():
    web, index, own = Source("web"), Source("index"), turn()
    search = Search([web], lambda folder: index).open()
    for claim in (None, None, "In 1912."):
        await search(own, 5, claim)
    assert (web.asked, index.asked) == (["When?"], ["When?", "In 1912."])


async def test_only_trusted_sources_are_asked():
    search = Search([Source("web")], Source)
    assert [each.source for each in (await search.open()(turn(trusted={"index"}), 5)).passages] == ["folder"]
    assert await search.open()(turn(trusted={"context"}), 5) == ([], [])
