"""Asks questions through the OpenAI SDK and `comeagain serve --config`, and prints the counts in /metrics.

python -m benchmarks.reprompting.papers triviaqa.jsonl --upstream http://127.0.0.1:8000 --start 2500
"""

import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import typer

from comeagain.engine.grading import is_right
from comeagain.engine.reprompt.pause_token import without_pauses
from comeagain.runtime.rows import Row
from comeagain.runtime.tables import read_records

PAPERS = Path(__file__).parents[2] / "examples" / "papers.toml"
COUNTERS = ("comeagain_verdicts_total", "comeagain_reprompts_total", "comeagain_unchecked_total")


@contextmanager
def serving(config: Path, upstream: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--config", str(config), "--upstream", upstream, "--port", str(port), "--store", "off"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [sys.executable, "-m", "comeagain.cli", "serve", *flags, "--no-access-log"]
    ) as proxy:
        try:
            while proxy.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/readyz").is_success:
                        break
                time.sleep(1)
            else:
                sys.exit("The proxy stopped while starting.")
            yield url
        finally:
            proxy.terminate()


def outcome(client: openai.OpenAI, model: str, row: Row) -> list[str]:
    question = row.text("question")
    completion = client.chat.completions.create(
        model=model,
        messages=[{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}],
        temperature=0,
        max_tokens=24,
    )
    verdict = completion.to_dict()["hallucination"]
    assert isinstance(verdict, dict)
    report, gold = verdict["reprompt"], [row.text("answer"), *row.texts("aliases")]
    grade = "right" if is_right(completion.choices[0].message.content or "", gold) else "wrong"
    flag = {True: "flagged", False: "clear", None: "unscored"}[verdict["flagged"]]
    facts = {
        f"answers {grade} and {flag}": True,
        f"scored by {verdict['detector']}": True,
        "prompts paraphrased": without_pauses(report["prompt"] or question) != question,
        "prompts paused": report["pauses"],
        f"wordings chosen with {'+'.join(report['methods'])}": report["methods"],
    }
    print(".", end="", file=sys.stderr, flush=True)
    return [fact for fact, holds in facts.items() if holds]


def main(
    questions: str,
    upstream: str = "http://127.0.0.1:8000",
    config: Path = PAPERS,
    start: int = 0,
    limit: int = 100,
    at_once: int = 8,
) -> None:
    rows = read_records(questions, start + limit)[start:]
    with serving(config, upstream) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        model, started = client.models.list().data[0].id, time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            outcomes = list(pool.map(lambda row: outcome(client, model, row), rows))
        print(f"\n{len(rows)} questions in {time.perf_counter() - started:.0f} s")
        for fact, count in sorted(Counter(fact for facts in outcomes for fact in facts).items()):
            print(f"{count:5} {fact}")
        for line in httpx.get(f"{url}/metrics").text.splitlines():
            if line.startswith(COUNTERS):
                print(line)


if __name__ == "__main__":
    typer.run(main)
