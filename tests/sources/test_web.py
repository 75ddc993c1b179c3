from contextlib import aclosing

import pytest
from aiohttp import web

from comeagain.engine.prompt import Passage
from comeagain.engine.verify.search import SearchQuery, SourceError
from comeagain.sources.web import LARGEST_REPLY, Brave, Searxng
from support.evidence import answering, search_engine, searxng_reply

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def search(source, query="titanic"):
    async with aclosing(source):
        return await source.search(SearchQuery(query) if isinstance(query, str) else query, 5)


@pytest.mark.parametrize("path", ["", "search"])
async def test_searxng_gives_its_infobox_and_then_its_results(path):
    box = {"infobox": "Titanic", "id": "https://example.org/wiki", "content": "A British liner."}
    async with search_engine(searxng_reply("It sank &amp; broke.") | {"infoboxes": [box]}) as (url, requests):
        assert await search(Searxng(url + path)) == [
            Passage("Titanic\nA British liner.", "https://example.org/wiki", "web"),
            Passage("It sank & broke.", "https://example.org/0", "web"),
        ]
    assert [request.path_qs for request in requests] == ["/search?q=titanic&format=json"]


async def test_brave_gets_its_key_in_a_header_and_gives_plain_text():
    result = {"url": "https://example.org", "title": "Ship", "description": "<strong>1912</strong>"}
    reply = {"type": "search", "web": {"results": [result | {"extra_snippets": ["April."]}]}}
    async with search_engine(reply) as (url, requests):
        assert await search(Brave("key", url)) == [
            Passage("Ship\n1912\nApril.", "https://example.org", "web")
        ]
    assert (requests[0].headers["X-Subscription-Token"], requests[0].query["count"]) == ("key", "8")


async def test_brave_may_find_nothing():
    async with search_engine({"type": "search"}) as (url, _):
        assert await search(Brave("key", url)) == []


async def test_a_query_is_plain_words_within_the_limits():
    async with search_engine(searxng_reply()) as (url, requests):
        await search(Searxng(url), '!!g :fr site:a.org NOT "ship" &format=csv')
        await search(Searxng(url), "a " * 80)
        await search(Searxng(url), "supercalifragilistic " * 40)
        await search(Searxng(url), "?!")
    syntax, many, long = (request.query["q"] for request in requests)
    assert (syntax, len(many.split()), len(long)) == ("g fr site a.org not ship format csv", 50, 400)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (answering(403), "add json to search.formats"),
        (answering(500), "answered 500"),
        (answering(200, "<html>"), "JSON format"),
        (answering(200, " " * (LARGEST_REPLY + 1)), "more than 2 MB"),
        ({"results": "none"}, "JSON format"),
        (searxng_reply() | {"unresponsive_engines": [["google", "CAPTCHA"]]}, "no answer from its engines"),
        (answering(302, Location="/elsewhere"), "answered 302"),
    ],
)
async def test_a_failure_names_its_cause_after_one_request(reply, cause):
    async with search_engine(reply) as (url, requests):
        with pytest.raises(SourceError, match=cause):
            await search(Searxng(url))
    assert len(requests) == 1


async def test_a_spent_quota_is_not_asked_again():
    spent = answering(429, X_RateLimit_Remaining="1, 0", X_RateLimit_Reset="1, 86400")
    async with search_engine(spent) as (url, requests), aclosing(Brave("key", url)) as brave:
        for _ in range(2):
            with pytest.raises(SourceError, match="rate limit"):
                await brave.search(SearchQuery("titanic"), 5)
    assert len(requests) == 1


async def test_a_limit_for_each_second_is_waited_out():
    """The second window is Brave's month, here on a plan without a quota: 0 of 0 remaining."""
    limit = answering(
        429, X_RateLimit_Limit="1, 0", X_RateLimit_Remaining="0, 0", X_RateLimit_Reset="1, 1419704"
    )

    async def reply(request):
        found = {"web": {"results": [{"description": "It sank."}]}}
        return await limit(request) if len(requests) == 1 else web.json_response(found)

    async with search_engine(reply) as (url, requests):
        assert [passage.text for passage in await search(Brave("key", url))] == ["It sank."]
    assert len(requests) == 2


async def test_the_headers_are_those_that_searxngs_limiter_asks_for():
    async with search_engine(searxng_reply()) as (url, requests):
        await search(Searxng(url))
    headers = requests[0].headers
    assert "text/html" in headers["Accept"]
    assert "gzip" in headers["Accept-Encoding"]
    assert headers["Accept-Language"]
    assert (headers["User-Agent"], headers["Connection"]) == ("comeagain", "keep-alive")


@pytest.mark.parametrize(("exempt", "answerer"), [("", "proxy"), ("127.0.0.1", "engine")])
async def test_the_proxy_variables_are_followed(monkeypatch, exempt, answerer):
    async with (
        search_engine(searxng_reply("engine")) as (url, _),
        search_engine(searxng_reply("proxy")) as (proxy, _),
    ):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", exempt)
        assert [passage.text for passage in await search(Searxng(url))] == [answerer]


async def test_a_follow_up_takes_the_question_before_it_and_never_the_reply():
    async with search_engine(searxng_reply()) as (url, requests):
        await search(
            Searxng(url), SearchQuery("When did it sink?", ("Who built the Titanic?",), "Our secret yard.")
        )
    assert requests[0].query["q"] == "when did it sink who built the titanic"
