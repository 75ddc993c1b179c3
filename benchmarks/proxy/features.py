"""The CPU time of each feature that needs no model, through each interface, on a small and a large input.

The large input is ten times the small one, so time is linear or better if the last column is 10 or less.
A command is timed inside this process. Its start-up is what a new process takes beyond that.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import Any

import answers
import msgspec
import servers
import uvloop
from answers import LONG_QUESTION, MODEL, SHORT_QUESTION, SHORT_TOKENS, TAG, Json
from load import CHAT, asking, cpu_milliseconds

from comeagain import Guard, Settings
from comeagain.cli.main import build_app
from comeagain.engine.record import Label, Record, to_row
from comeagain.training.checker.tables import read_examples
from comeagain.training.recordings import Recording

APIS = {
    "Chat": CHAT,
    "Completions": "/v1/completions",
    "Responses": "/v1/responses",
    "Messages": "/v1/messages",
}
TAGS = answers.new_tags()

Feature = tuple[str, int, Callable[[int], float]]
"""A feature's name and unit, its small size, and a function that gives its milliseconds of CPU at a size."""


def unique(value: Any) -> Any:
    return json.loads(json.dumps(value).replace(TAG, next(TAGS)))


def prose(sentences: int) -> str:
    return " ".join(
        f"The tower {next(TAGS)} was built in {1500 + number % 500}." for number in range(sentences)
    )


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return 1000 * (time.process_time() - began)


def proxy_features() -> Iterator[Feature]:
    def timed(path: str, request_of: Callable[[int], Json], size: int) -> float:
        return uvloop.run(cpu_milliseconds(proxy, request_of(size), 1, 5, path))

    def answer(name: str, path: str, **options: Any) -> Feature:
        return (
            f"{name}, tokens",
            200,
            partial(timed, path, partial(asking, LONG_QUESTION, path=path, **options)),
        )

    def after_passage(kilobytes: int) -> Json:
        return asking(f"{prose(kilobytes * 28)}\n\n{SHORT_QUESTION}", SHORT_TOKENS)

    def after_turns(path: str, count: int) -> Json:
        turns = [{"role": ("user", "assistant")[number % 2], "content": prose(5)} for number in range(count)]
        turns.append({"role": "user", "content": SHORT_QUESTION})
        return asking("", SHORT_TOKENS, path) | {"input" if path == APIS["Responses"] else "messages": turns}

    flags = "--evidence", "off", "--store-text", "--allow-loosening"
    block = {"action": "block", "threshold": 1}
    with (
        servers.replay_backend() as backend,
        servers.come_again(Path(sys.executable), backend.url, *flags) as proxy,
    ):
        for api, path in APIS.items():
            yield answer(f"{api}, whole", path)
            yield answer(f"{api}, streamed", path, stream=True)
            yield answer(f"{api}, streamed under block", path, stream=True, comeagain=block)
            if api != "Completions":
                yield f"{api}, earlier messages", 200, partial(timed, path, partial(after_turns, path))
        yield answer("Chat, with the client's logprobs", CHAT, logprobs=True, top_logprobs=1)
        yield "Chat, kB of prompt", 100, partial(timed, CHAT, after_passage)


def library_features() -> Iterator[Feature]:
    def timed(path: str, tokens: int) -> float:
        exchange = asking(LONG_QUESTION, tokens, path), answers.whole(path, tokens, 2)
        return sum(milliseconds(guard.score, *unique(exchange)) for _ in range(3)) / 3

    with Guard(Settings(evidence="off")) as guard:
        for api in ("Chat", "Completions", "Responses"):
            yield f"Guard.score, {api}, tokens", 200, partial(timed, APIS[api])


def recordings(count: int) -> Iterator[Json]:
    """Labelled answers. The less sure an answer is, the likelier it is wrong."""
    chance, entries = random.Random(count), answers.entries_of(40, 0)
    for _ in range(count):
        doubt = chance.random()
        yield unique(
            {
                "model": MODEL,
                "messages": [{"role": "user", "content": LONG_QUESTION}],
                "text": answers.text_of(entries),
                "tokens": [entry["token"] for entry in entries],
                "logprobs": [3 * doubt * entry["logprob"] for entry in entries],
                "wrong": chance.random() < doubt,
            }
        )


async def exported(count: int) -> list[Json]:
    """The same answers, as `comeagain export` writes them."""
    rows = []
    async with Guard(Settings()) as guard:
        for number, given in enumerate(recordings(count)):
            answer = msgspec.convert(given, Recording)
            pipeline = guard.pipeline(answer.prompt, MODEL)
            checked = await pipeline.checks.check(answer.draft)
            record = Record(f"chatcmpl-{number}", "", MODEL, time.time(), checked.verdict)
            record.findings, record.setup = checked.findings.bare(), pipeline.policy.setup
            record.conversation, record.prompt, record.answer = answer.prompt, answer.asked, answer.text
            rows.append(to_row(record.with_labels([Label(given["wrong"])])))
    return rows


def command_features(folder: Path) -> Iterator[Feature]:
    def table(rows: Any) -> Path:
        path = folder / f"{next(TAGS)}.jsonl"
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    def records(count: int) -> Path:
        return table(uvloop.run(exported(count)))

    def documents(count: int) -> Path:
        (path := folder / next(TAGS)).mkdir()
        for number in range(count):
            (path / f"{number}.md").write_text(f"# Part {number}\n\n{prose(60)}\n\n## More\n\n{prose(60)}\n")
        return path

    def timed(name: str, arguments_of: Callable[[int], list[object]], size: int) -> float:
        app, arguments = build_app((name,)), [name, *map(str, arguments_of(size))]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return milliseconds(partial(app, standalone_mode=False), arguments)

    def start_up(name: str, arguments_of: Callable[[int], list[object]], size: int) -> float:
        return in_new_process(name, *arguments_of(size)) - timed(name, arguments_of, size)

    def out(suffix: str = "") -> Path:
        return folder / f"{next(TAGS)}{suffix}"

    commands: list[tuple[str, str, int, Callable[[int], list[object]]]] = [
        ("score", "recorded answers", 100, lambda size: [table(recordings(size))]),
        (
            "index",
            "files of 4 kB",
            20,
            lambda size: [documents(size), "--index", out(), "--embeddings", "off"],
        ),
        ("calibrate", "records", 200, lambda size: [records(size), "--output", out(".json")]),
        (
            "replay",
            "records",
            200,
            lambda size: [records(size), "--threshold", 0.6, "--report", out(".html")],
        ),
    ]
    for name, unit, size, arguments_of in commands:
        yield f"{name}, {unit}", size, partial(timed, name, arguments_of)
        yield f"{name}, start-up", 0, lambda _, own=(name, arguments_of, size): start_up(*own)
    yield "--help, start-up", 0, lambda _: in_new_process("--help")

    def labelled(count: int) -> Path:
        rows = ({"context": prose(60), "answer": prose(3), "wrong": number % 2} for number in range(count))
        return table(rows)

    yield "train, reading rows of 2 kB", 500, lambda size: milliseconds(read_examples, str(labelled(size)))


def in_new_process(*arguments: object) -> float:
    before = sum(getrusage(RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-P", "-m", "comeagain.cli", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return 1000 * (sum(getrusage(RUSAGE_CHILDREN)[:2]) - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="Time the features whose name has one of these."
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="The sizes take turns, and the least time counts."
    )
    options = parser.parse_args()
    print("| Feature | Small input | CPU ms | On ten times as much | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for features in (proxy_features(), library_features(), command_features(Path(folder))):
            for name, size, timed in features:
                if not any(part in name for part in options.only):
                    continue
                if not size:
                    print(
                        f"| {name} | | {min(timed(0) for _ in range(options.rounds)):,.0f} | | |", flush=True
                    )
                    continue
                # The first run pays for imports and for what is loaded once.
                timed(size)
                rounds = [(timed(size), timed(10 * size)) for _ in range(options.rounds)]
                small, large = map(min, zip(*rounds, strict=True))
                print(
                    f"| {name} | {size:,} | {small:,.1f} | {large:,.1f} | {large / small:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
