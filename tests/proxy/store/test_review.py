"""The management routes: what a reviewer can do, and what a client's key can and cannot see."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from comeagain.engine.prompt import Passage
from comeagain.engine.verdict import Unchecked
from comeagain.engine.verify.report import EvidenceReport, SentenceCheck
from comeagain.proxy.store.database import DAY
from support.backend import answering, chat
from support.stores import DATABASES, SECRET, fill, record

ROUTES = "/v1/hallucination"
KEYS = {
    "quality": {"key": "quality", "role": "reviewer"},
    "support": {"key": "support"},
    "sales": {"key": "sales"},
}
everywhere = pytest.mark.parametrize("location", DATABASES, indirect=True)
WRONG = "The tower was built by *Zorbin*."


class Holder:
    """Someone with a key."""

    def __init__(self, proxy, key, header="authorization"):
        self._proxy, self._headers = proxy, {header: f"Bearer {key}" if header == "authorization" else key}

    def send(self, method, route, **options):
        return self._proxy.request(method, f"{ROUTES}/{route}", headers=self._headers, **options)

    def get(self, route, **query):
        return self.send("GET", route, params=query)

    def ids(self, route="recent", **query):
        return [each["id"] for each in self.get(route, **query).json()["data"]]

    def label(self, name, hallucinated=True, **more):
        return self.send("POST", f"{name}/feedback", json={"hallucinated": hallucinated, **more})

    def chat(self, **more):
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Who built it?"}]}
        headers = self._headers | {"x-request-id": "req-7"}
        return self._proxy.post("/v1/chat/completions", json=body | more, headers=headers)

    def ask(self):
        return self.chat().json()["id"]


def of(team, name, **fields):
    return record(name, f"team:{team}", team=team, **fields)


@pytest.fixture
def holders(start, location):
    """A reviewer and two clients, at a proxy whose store holds `records`."""

    def serve(records=(), **settings):
        fill(location, records)
        proxy = start(**{"store": location, "store_text": True, "keys": KEYS} | settings)
        return [Holder(proxy, table["key"]) for table in settings.get("keys", KEYS).values()]

    return serve


@pytest.mark.parametrize("stream", [False, True])
def test_a_record_has_all_that_a_reviewer_needs(holders, backend, stream):
    reviewer, client, _ = holders(action="block")
    backend.script = answering(WRONG)
    said = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "Who built it?")]
    messages = [{"role": role, "content": text} for role, text in said]
    client.chat(messages=messages, user="u-1", metadata={"ticket": "T-9"}, stream=stream)
    [found] = reviewer.get("recent").json()["data"]
    assert [(each["role"], each["text"]) for each in found["conversation"]["messages"]] == said
    assert (found["user"], found["metadata"], found["request_id"]) == ("u-1", {"ticket": "T-9"}, "req-7")
    assert (found["team"], found["hallucination"]["released"]) == ("support", 0)
    [span] = found["hallucination"]["spans"]
    assert found["answer"][span["start"] : span["end"]] == "Zorbin"
    for reply in (client.get(found["id"]), client.get("recent"), client.label(found["id"])):
        assert "Who built it?" in reply.text and "Zorbin" not in reply.text
    assert (client.ids(q="Zorbin"), reviewer.ids(q="Zorbin")) == ([], [found["id"]])


def test_records_belong_to_the_keys_name(start, location):
    name = Holder(start(store=location, keys=KEYS), "support").ask()
    rotated = start(store=location, keys=KEYS | {"support": {"key": "new"}, "sales": {"key": "support"}})
    assert [Holder(rotated, key).get(name).status_code for key in ("new", "support")] == [200, 404]


def test_a_key_that_is_given_a_name_keeps_its_earlier_records(start, location):
    name = Holder(start(store=location, api_keys=["support"]), "support").ask()
    assert Holder(start(store=location, keys=KEYS), "support").get(name).status_code == 200


@pytest.mark.parametrize("header", ["authorization", "api-key", "x-api-key"])
def test_keys_that_are_passed_through_each_see_their_own(start, header):
    proxy = start(store_text=True)
    ann, bob, nobody = Holder(proxy, "ann", header), Holder(proxy, "bob", header), Holder(proxy, "", "other")
    name = ann.ask()
    assert (ann.ids(), bob.ids(), nobody.ids()) == ([name], [], [])


@everywhere
def test_no_route_tells_one_team_of_anothers_records(holders):
    reviewer, _, other = holders([of("support", "a", hallucinated=True, model="private")])
    refusals = (
        other.get("a"),
        other.label("a", False),
        other.send("DELETE", "a/feedback"),
        other.send("DELETE", "a"),
        other.get("recent", after="a"),
    )
    assert [reply.status_code for reply in refusals] == [404, 404, 404, 404, 400]
    for query in ({}, {"team": "support"}, {"model": "private"}):
        assert other.ids(**query) == other.ids(q=SECRET, **query) == other.ids("sample", **query) == []
        assert other.get("labels", **query).json()["all"]["wrong"] == 0
        report = other.get("report", by="metadata.note", **query).json()
        assert (report["current"]["answers"], report["groups"], report["metadata_keys"]) == (0, [], [])
        assert not any(bucket["flagged"] for bucket in other.get("rate", **query).json()["data"])
    assert [who.get("overview").json()["models"] for who in (other, reviewer)] == [[], ["private"]]
    assert reviewer.get("a").json()["hallucinated"] is True


def test_feedback_on_the_first_of_two_answers_with_one_id_labels_the_first(holders, backend):
    reviewer, client, _ = holders()
    names = []
    for text in ("It was Ann.", "It was Bob."):
        backend.script = lambda body, text=text: chat(body, text) | {"id": "chatcmpl-1"}
        names.append(client.ask())
    assert client.label(names[0]).json()["answer"] == "It was Ann."
    listed = reviewer.get("recent").json()["data"]
    assert [(each["answer"], each["hallucinated"]) for each in listed] == [
        ("It was Bob.", None),
        ("It was Ann.", True),
    ]


@everywhere
def test_filters(holders):
    failed = {"unchecked": [Unchecked("evidence", "deadline")]}
    reviewer, *_ = holders(
        [
            of("support", "old", age=2 * DAY, hallucinated=False),
            of("support", "would", age=40, verdict={"would": "block"}, hallucinated=True),
            of("sales", "blocked", age=30, verdict={"released": 0}, model="big"),
            of("sales", "clear", age=20, flagged=False),
            of("sales", "unchecked", age=10, flagged=None, verdict=failed),
        ]
    )
    yesterday = time.time() - DAY
    for query, expected in [
        ({"flagged": True}, "blocked would old"),
        ({"flagged": False}, "clear"),
        ({"blocked": True}, "blocked would"),
        ({"unchecked": True}, "unchecked"),
        ({"labelled": True}, "would old"),
        ({"labelled": False, "flagged": True}, "blocked"),
        ({"hallucinated": False}, "old"),
        ({"model": "big"}, "blocked"),
        ({"team": "support", "since": int(yesterday)}, "would"),
        ({"until": datetime.fromtimestamp(yesterday, UTC).isoformat()}, "old"),
        ({"until": 0}, ""),
        ({"since": "2001-01-01", "team": "' OR 1=1 --\0"}, ""),
    ]:
        assert reviewer.ids(**query) == expected.split(), query


@everywhere
def test_search_takes_words_as_they_are_in_any_script(holders):
    texts = ["Große Straße", "100% of x_y", "100 of xzy", "北京是首都", "C:\\new 'it'", "refund the plan"]
    reviewer, *_ = holders([of("sales", f"id-{n}", text=text, age=n) for n, text in enumerate(texts)])
    for words, expected in [
        ("GROSSE", [0]),
        ("100%", [1]),
        ("x_y", [1]),
        ("首都", [3]),
        ("\\new 'it'", [4]),
        ("plan refund", [5]),
        ('"plan the"', []),
        ('"the plan"', [5]),
        ("id-2", [2]),
        ("req_1 100", [1, 2]),
    ]:
        assert reviewer.ids(q=words) == [f"id-{n}" for n in expected], words


@everywhere
def test_paging_gives_each_record_once_while_new_ones_arrive(holders):
    now = time.time() - 5
    _, client, _ = holders([of("support", str(n), time=now + n // 4) for n in range(10)])
    seen, query = [], {}
    for has_more in (True, True, True, False):
        page = client.get("recent", limit=3, **query).json()
        assert page["has_more"] is has_more
        seen += [each["id"] for each in page["data"]]
        query = {"after": seen[-1]}
        client.ask()
    assert seen == list("9876543210")


def test_a_comment_is_kept_with_the_name_of_the_key(holders):
    reviewer, client, _ = holders([of("support", "a")])
    reviewer.label("a", comment="The price is 24.")
    found = client.get("a").json()
    assert (found["hallucinated"], found["comment"], found["by"]) == (True, "The price is 24.", "quality")
    assert reviewer.send("DELETE", "a").json()["deleted"]
    assert reviewer.ids() == reviewer.ids(q="price") == []


@everywhere
def test_a_client_neither_overrules_a_reviewer_nor_erases_a_review_unseen(holders):
    reviewer, client, _ = holders([of("support", "a"), of("support", "b", age=1)])
    reviewer.label("a", comment=f"No {SECRET}", sampled=True)
    for name in "ab":
        client.label(name, False, comment="Thumbs up").json()
    found = client.get("a").json()
    assert (found["hallucinated"], [label["by"] for label in found["labels"]]) == (
        True,
        ["quality", "support"],
    )
    assert [client.send("DELETE", name).status_code for name in "ab"] == [200, 200]
    assert client.ids() == reviewer.ids(q=SECRET) == reviewer.ids(q="thumbs") == []
    reply = reviewer.get("recent")
    [left] = reply.json()["data"]
    assert (left["id"], left["hallucinated"], left["erased"]["by"]) == ("a", True, "support")
    assert SECRET not in reply.text and "Thumbs" not in reply.text
    assert reviewer.get("labels").json()["sampled"]["wrong"] == 1
    assert reviewer.send("DELETE", "a").is_success and reviewer.ids() == []


def test_an_odd_temperature_is_stored_readably(holders, caplog):
    _, client, _ = holders()
    client.chat(temperature=True)
    [found] = client.get("recent").json()["data"]
    assert found["conversation"]["temperature"] == 1 and "cannot be read" not in caplog.text


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("level", ["full", "own", "flag", "none"])
def test_only_full_shows_a_client_anything_of_the_index(holders, level, expired):
    quoted = {"quote": "hidden", "source": "hidden.pdf", "explanation": "hidden", "origin": "index"}
    check = SentenceCheck(start=0, end=8, text=SECRET, label="refute", support=0.1, **quoted)
    made = of(
        "support",
        "a",
        verdict={"evidence": EvidenceReport(sentences=[check], origins=["index"])},
        passages=[Passage("hidden", "hidden.pdf", "index")],
    )
    reviewer, client, _ = holders([made.without_text() if expired else made], expose=level)
    reviewer.label("a", comment="It says: hidden")
    for reply in (client.get("a"), client.get("recent")):
        assert ("hidden" in reply.text) == (level == "full")
    assert client.ids(q="hidden") == []
    shown = client.get("a").json()["hallucination"]
    assert (shown is None, len(shown or ()) == 4) == (level == "none", level == "flag")
    assert ("hidden.pdf" in reviewer.get("a").text) != expired


@everywhere
def test_no_filter_or_count_gives_away_a_verdict_that_is_not_exposed(holders):
    records = [
        of("support", name, model=name, verdict={"would": "block"}) for name in ("none", "flag", "own")
    ]
    _, client, _ = holders(records, models={name: {"expose": name} for name in ("none", "flag")})
    assert (sorted(client.ids(flagged=True)), client.ids(blocked=True)) == (["flag", "own"], ["own"])
    assert client.get("recent", flagged=True, model="none").status_code == 403
    assert client.get("labels", model="none").status_code == 403
    assert sum(bucket["flagged"] for bucket in client.get("rate").json()["data"]) == 2
    reports = [client.get("report", **query).json()["current"] for query in ({}, {"model": "own"})]
    assert [(each["flagged"], each["blocked"]) for each in reports] == [(2, None), (1, 1)]
    assert client.get("labels").json()["all"]["actual"]["right_blocked"] is None


def test_the_sample_favours_no_verdict_and_survives_other_labels(holders, monkeypatch):
    monkeypatch.setattr("comeagain.proxy.store.rows.random", random.Random(0))
    reviewer, *_ = holders([of("sales", str(n), flagged=n < 300, age=n) for n in range(1000)])
    drawn = reviewer.ids("sample", limit=200)
    assert 45 < sum(int(name) < 300 for name in drawn) < 75
    reviewer.label(drawn[0], sampled=True)
    reviewer.label(drawn[1])
    assert reviewer.ids("sample", limit=2) == drawn[1:3]


@everywhere
def test_the_labels_show_the_trade_at_each_threshold(holders):
    cases = [(True, True), (True, False), (False, True), (False, False), (False, False), (None, True)]
    reviewer, *_ = holders(
        [
            of("sales", str(n), flagged=flagged, hallucinated=wrong, sampled=n < 3)
            for n, (flagged, wrong) in enumerate(cases)
        ]
    )
    labels = reviewer.get("labels").json()
    assert [(labels[name]["right"], labels[name]["wrong"]) for name in ("sampled", "all")] == [(1, 2), (3, 3)]
    assert labels["all"]["actual"] == {
        "right_flagged": 1,
        "wrong_missed": 2,
        "right_blocked": 1,
        "wrong_delivered": 2,
    }
    curve = {
        each["threshold"]: (each["right_flagged"], each["wrong_missed"]) for each in labels["all"]["curve"]
    }
    assert [curve[cut] for cut in (0, 0.2, 0.21, 0.9, 0.91)] == [(3, 1), (3, 1), (1, 2), (1, 2), (0, 3)]


@everywhere
@pytest.mark.parametrize(("settings", "expected"), [({}, 2), ({"fail_closed": False}, 1)])
def test_an_unchecked_answer_counts_as_blocked_at_any_threshold(holders, settings, expected):
    failed = {"unchecked": [Unchecked("evidence", "deadline")]}
    records = [
        of("sales", "a", hallucinated=False),
        of("sales", "b", flagged=None, verdict=failed, hallucinated=False),
    ]
    reviewer, *_ = holders(records, action="block", shadow=True, **settings)
    trade = reviewer.get("labels").json()["all"]
    assert (trade["actual"]["right_flagged"], trade["actual"]["right_blocked"]) == (1, expected)
    assert trade["curve"][-1]["right_blocked"] == expected - 1


@everywhere
def test_reviewers_are_given_different_records_until_a_lease_ends(holders, monkeypatch):
    keys = KEYS | {"audit": {"key": "audit", "role": "reviewer"}}
    first, client, _, second = holders([of("support", str(n), age=n) for n in range(12)], keys=keys)
    assert len(client.ids("sample")) == 12
    asking = [(first, ""), (second, ""), (first, "colleague")]
    with ThreadPoolExecutor(3) as threads:
        lots = list(threads.map(lambda each: each[0].ids("sample", limit=4, reader=each[1]), asking))
    assert sorted(int(name) for lot in lots for name in lot) == list(range(12))
    first.label(lots[0][0], sampled=True)
    assert sorted(first.ids("sample")) == sorted(lots[0][1:])
    assert second.get(lots[0][0]).json()["labels"][0]["by"] == "quality"
    for module in ("sql", "redis_queries"):
        monkeypatch.setattr(f"comeagain.proxy.store.{module}.LEASE_SECONDS", -1)
    assert len(first.ids("sample")) == 3 and len(second.ids("sample")) == 7


@everywhere
def test_undo_takes_back_ones_own_label_and_the_one_before_counts_again(holders):
    reviewer, client, _ = holders([of("support", "a")])
    early = reviewer.label("a", False, comment="Early", sampled=True).json()["labels"][0]["time"]
    client.label("a", False, comment="Thumbs up")
    reviewer.label("a", True, comment="A slip")
    found = reviewer.send("DELETE", "a/feedback").json()
    assert (found["hallucinated"], found["comment"], reviewer.ids(q="slip")) == (False, "Early", [])
    for status in (200, 404):
        assert reviewer.send("DELETE", "a/feedback", params={"time": early}).status_code == status
    assert [label["comment"] for label in reviewer.get("a").json()["labels"]] == ["Thumbs up"]
    assert reviewer.send("DELETE", "a/feedback").json()["error"]["code"] == "label_not_found"
    assert client.send("DELETE", "a/feedback").json()["hallucinated"] is None
    assert reviewer.ids(labelled=False) == reviewer.ids("sample") == ["a"]
    assert reviewer.get("labels").json()["all"]["right"] == 0


@everywhere
def test_a_reviewer_tells_apart_two_teams_answers_with_one_id(holders):
    reviewer, _, sales = holders([of("support", "a", age=2), of("sales", "a", age=1)])
    second, first = reviewer.ids()
    assert (first, reviewer.ids(after=second), reviewer.label(second).json()["team"]) == ("a", ["a"], "sales")
    assert (sales.get("a").json()["hallucinated"], reviewer.get("a").json()["hallucinated"]) == (True, None)


@everywhere
def test_a_period_stands_beside_the_one_before_and_breaks_down(holders):
    failed = {"unchecked": [Unchecked("evidence", "deadline")], "would": "block"}
    reviewer, *_ = holders(
        [
            of("support", "a", age=0.5 * DAY, metadata={"x": "1", "plan": "pro"}, hallucinated=True),
            of("support", "b", age=1.5 * DAY, metadata={"plan": "pro"}, flagged=False),
            of("sales", "c", age=1.6 * DAY, metadata={}, flagged=None, verdict=failed, model="big"),
            of("support", "d", age=8 * DAY, metadata={"plan": "pro"}),
            of("support", "labelled, and past store_days", age=12 * DAY, hallucinated=True),
        ],
        store_days=10,
    )
    report = reviewer.get("report").json()
    counts = {"answers": 3, "flagged": 1, "clear": 1, "blocked": 1, "unchecked": 1, "right": 0, "wrong": 1}
    assert counts.items() <= report["current"].items() and report["step"] == DAY
    assert [each["answers"] for each in report["current"]["data"]] == [0, 0, 0, 0, 0, 2, 1]
    assert (report["previous"]["answers"], report["metadata_keys"]) == (1, ["plan", "x"])
    for by, largest, other in [
        ("team", "support", "sales"),
        ("model", "model", "big"),
        ("metadata.plan", "pro", None),
    ]:
        groups = reviewer.get("report", by=by).json()["groups"]
        assert [(each["name"], each["current"]["answers"]) for each in groups] == [(largest, 2), (other, 1)]
        assert (groups[0]["previous"]["flagged"], groups[1]["previous"]) == (1, None)
    reviewer.send("DELETE", "a")
    assert [each["name"] for each in reviewer.get("report", by="metadata.x").json()["groups"]] == [None]
    for name, value in [("by", "colour"), ("step", "minute"), ("since", "2999-01-01")]:
        assert reviewer.get("report", **{name: value}).json()["error"]["param"] == name


def test_bad_input_is_named_and_changes_nothing(holders):
    reviewer, *_ = holders([of("sales", "a")])
    for name, value in [
        ("limit", 0),
        ("limit", 201),
        ("flagged", "maybe"),
        ("since", "soon"),
        ("q", "x" * 201),
    ]:
        reply = reviewer.get("recent", **{name: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    long = b'{"hallucinated": true, "comment": "%s"}' % (b"x" * 2001)
    for body in (b"", b"[" * 99_999, b'{"hallucinated": "yes"}', b'{"comment": "only"}', b"\xff", long):
        assert reviewer.send("POST", "a/feedback", content=body).json()["error"]["code"] == "invalid_feedback"
    assert reviewer.ids(labelled=False) == ["a"]


def test_a_store_that_is_off_says_so(start):
    assert start(store="off").get(f"{ROUTES}/recent").json()["error"]["code"] == "store_off"
