"""What Come Again costs while scoring, beside LiteLLM and vllm-router while only forwarding.

The peers, and the base install of this checkout, go into environments of their own under --cache.
"""

import argparse
import asyncio
import json
import resource
import statistics
import time
from itertools import chain
from pathlib import Path
from typing import Any

import servers
import uvloop
from load import run_load
from replay import LONG_QUESTION, MODEL, PACED, SHORT_QUESTION, SHORT_TOKENS
from servers import Server

ROOT = Path(__file__).parents[2]
CONNECTIONS = 64
OPEN_STREAMS = 1000
NAMES = ("Backend", "Come Again", "Unpaced", "LiteLLM", "vllm-router")


def asking(question: str, tokens: int, **options: Any) -> dict[str, Any]:
    return {
        "model": MODEL,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": tokens,
        **options,
    }


SHORT = asking(SHORT_QUESTION, SHORT_TOKENS)
PACED_STREAM = asking(LONG_QUESTION, 200, stream=True, temperature=PACED)
LOADS = {
    "short answer": SHORT,
    "200 tokens whole": asking(LONG_QUESTION, 200),
    "200 tokens streamed at once": asking(LONG_QUESTION, 200, stream=True),
    "200 tokens paced at 50 a second": PACED_STREAM,
}


async def measure(server: Server, seconds: float) -> dict[str, float]:
    figures = {}
    for name, body in LOADS.items():
        await run_load(server.port, body | {"temperature": 0}, 4, 0.2)
        before = server.cpu_seconds()
        timings = await run_load(server.port, body, CONNECTIONS, seconds)
        # The store writes in the background, and that counts too.
        await asyncio.sleep(1)
        figures[f"CPU ms, {name}"] = 1000 * (server.cpu_seconds() - before) / len(timings.latencies)
        if body is not PACED_STREAM:
            figures[f"Requests/s, {name}"] = len(timings.latencies) / timings.seconds
    cuts = statistics.quantiles((await run_load(server.port, SHORT, 1, seconds)).latencies, n=100)
    figures |= {"p50 ms, short answer": 1000 * cuts[49], "p99 ms, short answer": 1000 * cuts[98]}
    first_tokens = (
        await run_load(server.port, SHORT | {"stream": True, "temperature": PACED}, 1, seconds)
    ).first_tokens
    return figures | {
        "First token ms": 1000 * statistics.median(first_tokens),
        "Memory MB": server.megabytes(),
    }


async def measure_scale(server: Server) -> dict[str, float]:
    streams = asyncio.create_task(run_load(server.port, PACED_STREAM, OPEN_STREAMS, 0))
    peak = 0.0
    while not streams.done():
        peak = max(peak, server.megabytes())
        await asyncio.sleep(0.1)
    await streams

    async def ratio(small: dict[str, Any], large: dict[str, Any]) -> float:
        """Of the median times. The sizes take turns, since a shared machine's speed drifts."""
        turns = [(await run_load(server.port, body, 1, 0.4)).latencies for body in (small, large) * 10]
        return statistics.median(chain(*turns[1::2])) / statistics.median(chain(*turns[::2]))

    def prompt_of(size: int) -> dict[str, Any]:
        words = " ".join(f"The tower number {number} stands in Paris." for number in range(size // 36))
        return asking(f"{words[:size]}\n\n{SHORT_QUESTION}", SHORT_TOKENS)

    figures = {f"Memory MB, {OPEN_STREAMS} open streams": peak}
    held = {"stream": True, "comeagain": {"action": "block", "threshold": 1}}
    for name, options in (("whole", {}), ("streamed", {"stream": True}), ("streamed under block", held)):
        sizes = (asking(LONG_QUESTION, tokens, **options) for tokens in (2000, 20_000))
        figures[f"Time for 20,000 tokens over 2,000, {name}"] = await ratio(*sizes)
    return figures | {"Time for a 1 MB prompt over 100 kB": await ratio(prompt_of(10**5), prompt_of(10**6))}


def print_table(results: dict[str, dict[str, float]]) -> None:
    print("| | " + " | ".join(results) + " |\n" + "|---" * (len(results) + 1) + "|")
    for row in dict.fromkeys(row for figures in results.values() for row in figures):
        cells = (
            f"{figures[row]:,.{2 if figures[row] < 100 else 0}f}" if row in figures else ""
            for figures in results.values()
        )
        print(f"| {row} | " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "comeagain-ci")
    parser.add_argument("--seconds", type=float, default=4, help="How long each load runs.")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--out", type=Path, help="Save the figures as JSON.")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    python = servers.environment_with(options.cache / "base", "--editable", str(ROOT)) / "bin/python"
    peers = servers.environment_with(options.cache / "peers", *servers.PEERS)
    results: dict[str, dict[str, float]] = {}
    flags = "--allow-loosening", "--api-keys", servers.KEY
    with servers.replay_backend() as backend:
        starters = {
            "Backend": servers.replay_backend,
            "Come Again": lambda: servers.come_again(python, backend.url, *flags),
            "Unpaced": lambda: servers.come_again(python, backend.url, *flags, "--stream-interval", 0),
            "LiteLLM": lambda: servers.litellm(peers, backend.url),
            "vllm-router": lambda: servers.vllm_router(peers, backend.url),
        }
        for name in options.only:
            began = time.perf_counter()
            with starters[name]() as server:
                results[name] = {"Start-up s": time.perf_counter() - began}
                results[name] |= uvloop.run(measure(server, options.seconds))
                results[name] |= uvloop.run(measure_scale(server)) if name == "Come Again" else {}
    print_table(results)
    if options.out:
        options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
