"""The sample help centre, searched with the real embedding model."""

import shutil
from contextlib import aclosing
from pathlib import Path

import pytest

from comeagain import Settings
from comeagain.engine.errors import ComeAgainError, Overloaded
from comeagain.engine.policy import Grounding
from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.stages import Turn
from comeagain.runtime import retrieval
from comeagain.runtime.model_service import Models
from comeagain.runtime.retrieval import DEFAULT_EMBEDDINGS, VectorSearch, choose_embeddings, open_indexer
from support.servers import models_in_a_thread

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

HELP_CENTRE = Path(__file__).parents[2] / "examples/help-centre"


def update(folder, documents=HELP_CENTRE, wanted=None):
    model = choose_embeddings(folder, wanted, "cpu", pytest.fail)
    return open_indexer(folder, model, "cpu", pytest.fail).update(documents)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    update(folder := tmp_path_factory.mktemp("index"))
    return folder


async def search(folder, *said, worker=None):
    worker = worker or VectorSearch("cpu")

    async def work(job):
        return worker(job)

    messages = tuple(Message("assistant" if n % 2 else "user", text) for n, text in enumerate(said))
    turn = Turn(Prompt(messages), None, grounding=Grounding(index=str(folder)))
    return await retrieval.build(Settings(index=folder), work).open()(turn, 300)


@pytest.mark.parametrize(
    ("said", "fact"),
    [
        (["Can I get my money back?"], "Monthly plans are not refundable"),
        (["Is it cheaper for a non-profit?"], "Registered charities get 20% off"),
        (["¿Dónde se guardan mis datos?"], "Frankfurt"),
        (["パスワードを忘れました"], "Forgot password"),
        (["Is there a free trial?", "Yes, there is.", "How long is it?"], "for 14 days"),
        (["Is there a free trial?", "Yes, there is.", "Do you take PayPal?"], "PayPal is not accepted"),
    ],
)
async def test_paraphrases_other_languages_and_follow_ups_are_found(index, said, fact):
    passages, failures = await search(index, *said)
    assert not failures
    assert any(fact in passage.text and passage.origin == "index" for passage in passages[:3])


@pytest.fixture
def service():
    with models_in_a_thread(Settings()) as url:
        yield url


async def test_the_model_service_searches_by_meaning(index, service):
    turn = Turn(Prompt.of("¿Dónde se guardan mis datos?"), None, grounding=Grounding(index=str(index)))
    async with aclosing(Models(service)) as work:
        passages, failures = await retrieval.build(Settings(index=index), work).open()(turn, 300)
    assert not failures and any("Frankfurt" in passage.text for passage in passages[:3])


async def test_when_the_model_fails_the_words_are_kept_and_the_failure_is_named(index):
    def busy(job):
        raise Overloaded

    passages, failures = await search(index, "Is PayPal accepted?", worker=busy)
    assert passages[0].source == "billing.md"
    assert failures == ["The document index could be searched only by its words."]


async def test_without_the_extra_an_index_is_searched_by_words_and_says_so(index, monkeypatch):
    monkeypatch.setattr(retrieval, "is_installed", lambda *modules: False)
    passages, failures = await search(index, "Is PayPal accepted?", worker=pytest.fail)
    assert (passages[0].source, failures) == ("billing.md", [])
    assert 'needs the "evidence" extra' in retrieval.describe(Settings(index=index))[0]


def test_a_model_that_cannot_be_had_stops_only_those_who_asked_for_it(tmp_path, monkeypatch):
    (empty := tmp_path / "model").mkdir()
    monkeypatch.setattr(retrieval, "DEFAULT_EMBEDDINGS", str(empty))
    warnings = []
    assert choose_embeddings(tmp_path / "index", None, "cpu", warnings.append) is None
    assert warnings[0].startswith("Going on without embeddings. Cannot load")
    with pytest.raises(ComeAgainError, match="Cannot load the embedding model"):
        update(tmp_path / "index", wanted=str(empty))


async def test_embeddings_can_be_added_later_and_follow_each_change(tmp_path):
    folder, documents, worker = tmp_path / "index", tmp_path / "documents", VectorSearch("cpu")
    documents.mkdir()
    shutil.copy(HELP_CENTRE / "data.md", documents)
    update(folder, documents, "off")
    assert choose_embeddings(folder, None, "cpu", pytest.fail) is None
    assert (await search(folder, "¿Dónde se guardan mis datos?")).passages == []

    update(folder, HELP_CENTRE / "billing.md", DEFAULT_EMBEDDINGS)
    assert (
        "Frankfurt" in (await search(folder, "¿Dónde se guardan mis datos?", worker=worker)).passages[0].text
    )

    (documents / "data.md").write_text("We store all data in Oslo.")
    update(folder, documents)
    assert "Oslo" in (await search(folder, "¿Dónde se guardan mis datos?", worker=worker)).passages[0].text
