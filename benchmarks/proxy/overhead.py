"""What Come Again costs while scoring, beside LiteLLM and vllm-router while only forwarding.

All run at once, and take turns under each load, since a shared machine's speed drifts. A figure is the median
of the rounds. The peers go into environments of their own under --cache.
"""

import argparse
import asyncio
import resource
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import servers
import uvloop
from answers import LONG_QUESTION, SHORT_QUESTION, SHORT_TOKENS
from load import asking, cpu_milliseconds, run_load
from replay import PACED
from servers import Server

CONNECTIONS = 64
OPEN_STREAMS = 1000
NAMES = ("Come Again", "Unpaced", "LiteLLM", "vllm-router")
SHORT = asking(SHORT_QUESTION, SHORT_TOKENS)
PACED_STREAM = asking(LONG_QUESTION, 200, stream=True, temperature=PACED)
LOADS = {
    "short answer": (SHORT, 24),
    "200 tokens whole": (asking(LONG_QUESTION, 200), 8),
    "200 tokens streamed at once": (asking(LONG_QUESTION, 200, stream=True), 3),
    "200 tokens paced at 50 a second": (PACED_STREAM, 1),
}
"""Each load's request, and how often a connection sends it in a round. LiteLLM gets it once in all."""

Table = dict[str, dict[str, float]]
"""Figures by their row, and then by their server."""


async def measure_cpu(running: dict[str, Server], rounds: int) -> Table:
    table: Table = {}
    for load, (body, repeats) in LOADS.items():
        times = defaultdict(list)
        taking_part = {
            name: each for name, each in running.items() if name != "Unpaced" or body is PACED_STREAM
        }
        for server in taking_part.values():
            await cpu_milliseconds(server, body | {"temperature": 0}, 4, 8)
        for name, server in [*taking_part.items()] * rounds:
            if name != "LiteLLM":
                times[name].append(await cpu_milliseconds(server, body, CONNECTIONS, CONNECTIONS * repeats))
            elif not times[name]:
                times[name].append(await cpu_milliseconds(server, body, CONNECTIONS, CONNECTIONS))
        table[f"CPU ms, {load}"] = {name: statistics.median(own) for name, own in times.items()}
        if router := times.get("vllm-router"):
            table[f"Times vllm-router's, {load}"] = {
                name: statistics.median(ours / its for ours, its in zip(own, router, strict=False))
                for name, own in times.items()
            }
    return table


async def measure_latency(running: dict[str, Server]) -> Table:
    table: Table = defaultdict(dict)
    for name, server in running.items():
        cuts = statistics.quantiles((await run_load(server.port, SHORT, 1, 500)).latencies, n=100)
        streams = await run_load(server.port, SHORT | {"stream": True, "temperature": PACED}, 1, 15)
        table["p50 ms, short answer"][name] = 1000 * cuts[49]
        table["p99 ms, short answer"][name] = 1000 * cuts[98]
        table["First token ms"][name] = 1000 * statistics.median(streams.first_tokens)
    return table


async def peak_megabytes(server: Server) -> float:
    streams = asyncio.create_task(run_load(server.port, PACED_STREAM, OPEN_STREAMS, OPEN_STREAMS))
    peak = 0.0
    while not streams.done():
        peak = max(peak, server.megabytes())
        await asyncio.wait([streams], timeout=0.1)
    await streams
    return peak


async def measure(running: dict[str, Server], options: argparse.Namespace) -> None:
    def show(table: Table) -> None:
        for row, figures in table.items():
            cells = (f"{figures[name]:,.2f}" if name in figures else "" for name in running)
            print(f"| {row} | " + " | ".join(cells) + " |", flush=True)

    print("| | " + " | ".join(running) + " |\n" + "|---" * (len(running) + 1) + "|")
    show(await measure_cpu(running, options.rounds))
    show({"Memory MB": {name: server.megabytes() for name, server in running.items()}})
    if options.idle:
        show(await measure_latency(running))
        if ours := running.get("Come Again"):
            show({f"Memory MB, {OPEN_STREAMS} open streams": {"Come Again": await peak_megabytes(ours)}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "comeagain-ci")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--idle", action="store_true", help="The cores are idle, so also measure latency and 1,000 streams."
    )
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    python, flags = Path(sys.executable), ("--api-keys", servers.KEY)
    with ExitStack() as stack:
        backend = stack.enter_context(servers.replay_backend()).url
        starters = {
            "Come Again": servers.come_again(python, backend, *flags),
            "Unpaced": servers.come_again(python, backend, *flags, "--stream-interval", 0),
            "LiteLLM": servers.litellm(options.cache, backend),
            "vllm-router": servers.vllm_router(options.cache, backend),
        }
        running = {name: stack.enter_context(starters[name]) for name in options.only}
        uvloop.run(measure(running, options))


if __name__ == "__main__":
    main()
