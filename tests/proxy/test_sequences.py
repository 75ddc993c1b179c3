"""What must hold of `comeagain serve` through any sequence of reloads, worker deaths, labels and erasures."""

import random
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from comeagain.proxy.store import Query, read
from support.backend import answering, scripted_backend
from support.exchanges import PATHS, ask, bearer, request_body
from support.proxy import WITHOUT_MODELS, Proxy, serve_process, wait_until

RECORDS = "/v1/hallucination"
STEPS = {"ask": 14, "label": 14, "erase": 6, "rotate": 3, "spoil": 2, "kill": 1}
SPOILED = [
    "",
    'acton = "warn"\n{good}',
    "{good}\n[keys",
    'detector = "~models/x.json"\n{good}',
    "timeout = 1\n{good}",
]


def script(body):
    """Every answer is flagged, and so escalated. It repeats the question's mark."""
    mark = body["messages"][0]["content"]
    return answering(f"The code {mark} is from *Zorblat* *Quenya*.")(body)


@dataclass
class Answer:
    id: str
    mark: str
    labels: list[tuple[str, bool, str]] = field(default_factory=list)
    is_erased: bool = False


@dataclass
class World:
    """A deployment, and what its operator and clients have been told."""

    folder: Path
    backends: dict
    chance: random.Random
    generation: int = 0
    answers: list[Answer] = field(default_factory=list)
    proxy: Proxy = None

    def key(self, name, generation=None):
        return f"{name}-key-{self.generation if generation is None else generation}"

    def settings(self):
        return (
            f'upstream_key = "{self.key("small")}"\nescalate_model = "big"\n'
            f'models.big.upstream = "{self.backends["big"].url}"\n'
            f'models.big.upstream_key = "{self.key("big")}"\n'
            f'keys.app.key = "{self.key("app")}"\n'
            f'keys.quality = {{ key = "{self.key("quality")}", role = "reviewer" }}\n'
        )

    def send(self, method, path, key, **options):
        """On a connection of its own, so that any worker may get it."""
        return self.proxy.request(method, path, headers=bearer(key) | {"connection": "close"}, **options)

    def write(self, text, outcome):
        before = self.proxy.log().count(outcome)
        (self.folder / "settings.toml").write_text(text)
        wait_until(lambda: self.proxy.log().count(outcome) > before)

    def ask(self):
        mark = f"mark{len(self.answers):03}x"
        headers = bearer(self.key("app")) | {"connection": "close"}
        received = ask(self.proxy, headers=headers, question=mark)
        assert received.verdict["reprompt"]["model"] == "big"
        self.answers.append(Answer(received.id, mark))

    def label(self):
        answer, who = self.chance.choice(self.answers), self.chance.choice(["app", "quality"])
        wrong, comment = self.chance.random() < 0.5, f"{answer.mark} note {len(answer.labels)}"
        if not answer.is_erased:
            feedback = {"hallucinated": wrong, "comment": comment}
            self.send(
                "POST", f"{RECORDS}/{answer.id}/feedback", self.key(who), json=feedback
            ).raise_for_status()
            answer.labels.append((who, wrong, comment))

    def erase(self):
        answer, who = self.chance.choice(self.answers), self.chance.choice(["app", "quality"])
        if not answer.is_erased:
            self.send("DELETE", f"{RECORDS}/{answer.id}", self.key(who)).raise_for_status()
            answer.is_erased = True
            answer.labels = [(by, wrong, None) for by, wrong, _ in answer.labels if by == "quality" != who]

    def rotate(self):
        self.generation += 1
        self.write(self.settings(), "Reloaded")
        wait_until(
            lambda: all(self.send("GET", f"{RECORDS}/overview", self.key("app")).is_success for _ in range(8))
        )
        for backend in self.backends.values():
            backend.headers.clear()

    def spoil(self):
        """The refused file would bring back the first keys, if any part of it took effect."""
        good = self.settings().replace(f"-key-{self.generation}", "-key-0")
        self.write(self.chance.choice(SPOILED).replace("{good}", good), "stay in force")

    def kill(self):
        """Every worker, so that whatever answers next is a new one."""
        wait_until(
            lambda: (
                len(self.listed()) == sum(not each.is_erased or bool(each.labels) for each in self.answers)
            )
        )
        self.label()
        children = psutil.Process(self.proxy.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        for worker in workers:
            worker.kill()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                wait_until(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)

    def listed(self):
        return {each.id: each for each in read(str(self.folder / "store.db"), Query())}

    def check(self):
        for generation in range(self.generation):
            key = self.key("app", generation)
            assert self.send("POST", PATHS["chat"], key, json=request_body()).status_code == 401
        for name, backend in self.backends.items():
            assert {headers["authorization"] for headers in backend.headers} <= {f"Bearer {self.key(name)}"}
            assert "app-key" not in str(backend.headers)
        reply = self.send("GET", f"{RECORDS}/recent", self.key("quality"))
        records = {record["id"]: record for record in reply.json()["data"]}
        for answer in self.answers:
            assert not (answer.is_erased and answer.mark in reply.text)
            labels = records[answer.id]["labels"] if answer.id in records else []
            assert [(each["by"], each["hallucinated"], each["comment"]) for each in labels] == answer.labels

    def marks_on_disk(self):
        files = subprocess.run(["cat", *self.folder.glob("store.db*")], capture_output=True).stdout
        return {answer.mark for answer in self.answers if answer.mark.encode() in files}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.server) for seed in (1, 2, 3))])
@pytest.mark.slow
def test_keys_stay_revoked_labels_stay_and_erased_text_is_gone(tmp_path, seed):
    chance = random.Random(seed)
    steps = [name for name, count in STEPS.items() for _ in range(count)]
    chance.shuffle(steps)
    # The worst order is always among them: new workers, while the file is bad and a key has been revoked.
    at = steps.index("kill")
    steps[at:at] = ["rotate", "spoil"]
    with scripted_backend() as small, scripted_backend() as big:
        small.script = big.script = script
        world = World(tmp_path, {"small": small, "big": big}, chance)
        (tmp_path / "settings.toml").write_text(world.settings())
        flags = ["--upstream", small.url, "--config", tmp_path / "settings.toml", "--workers", 2]
        flags += ["--store", tmp_path / "store.db", "--store-text", "--threshold", 0.5]
        with serve_process(*flags, command=WITHOUT_MODELS) as world.proxy:
            for step in ("ask", *steps):
                getattr(world, step)()
                world.check()
            kept = {answer.mark for answer in world.answers if not answer.is_erased}
            wait_until(lambda: world.marks_on_disk() == kept, 20)
            assert "mark0" not in world.proxy.log()
