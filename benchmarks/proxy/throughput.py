"""Tokens a second from a real backend: directly without logprobs, and through the proxy with them."""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import aiohttp
import servers


async def tokens_a_second(url: str, model: str, requests: int, tokens: int, batch: int) -> float:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def ask(number: int) -> int:
            # A fixed length gives both sides the same work, and a fresh year defeats the prefix cache.
            messages = [
                {"role": "user", "content": f"What happened in the year {1000 + batch * requests + number}?"}
            ]
            body = {
                "model": model,
                "messages": messages,
                "max_tokens": tokens,
                "temperature": 0,
                "ignore_eos": True,
            }
            async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
                return (await reply.json())["usage"]["completion_tokens"]

        began = time.perf_counter()
        return sum(await asyncio.gather(*map(ask, range(requests)))) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", help="The backend's URL, without /v1.")
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2, help="Each is direct, proxied, proxied, direct.")
    options = parser.parse_args()
    with servers.come_again(Path(sys.executable), options.upstream) as proxy:
        rates: dict[str, list[float]] = {options.upstream: [], proxy.url: []}
        order = [proxy.url, *[options.upstream, proxy.url, proxy.url, options.upstream] * options.rounds]
        for batch, url in enumerate(order):
            rate = asyncio.run(tokens_a_second(url, options.model, options.requests, options.tokens, batch))
            rates[url] += [round(rate, 1)] if batch else []
    direct, proxied = rates.values()
    print(f"Direct: {direct}\nProxied: {proxied}\nProxied over direct: {sum(proxied) / sum(direct):.1%}")


if __name__ == "__main__":
    main()
