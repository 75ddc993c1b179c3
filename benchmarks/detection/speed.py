"""CPU time of one verdict: python -m benchmarks.detection.speed"""

import json
import timeit
from functools import partial
from pathlib import Path
from time import process_time

import msgspec

from comeagain.engine.align import align
from comeagain.engine.answer import Answer, Token
from comeagain.engine.detect import SHIPPED, load_detector
from comeagain.engine.prompt import Message, Prompt

WIRE = Path(__file__).parents[2] / "tests" / "proxy" / "wire"
PASSAGE = "The harbour was dredged in 1888, and the capital of the province moved there soon after. "


def recorded(name: str) -> tuple[Prompt, Answer]:
    exchange = json.loads((WIRE / f"{name}.json").read_text())
    body = exchange["body"]
    choice = (json.loads(body) if isinstance(body, str) else body)["choices"][0]
    tokens = msgspec.convert(choice["logprobs"]["content"], list[Token])
    for token in tokens:
        del token.alternatives[2:]
    messages = tuple(
        Message(message["role"], message["content"]) for message in exchange["request"]["messages"]
    )
    return Prompt(messages), align(choice["message"]["content"], tokens)


def repeated(answer: Answer, times: int) -> Answer:
    """Each copy has other letters, because a word that was seen before costs less."""
    tokens = [
        Token(
            token.text.replace("e", chr(0x101 + 2 * (i % 25))).replace("a", "aiouy"[i // 25 % 5]),
            token.logprob,
            token.alternatives,
        )
        for i in range(times)
        for token in [*answer.tokens, Token("\n", -0.1)]
    ]
    return align("".join(token.text for token in tokens), tokens)


def cases() -> dict[str, tuple[Prompt, Answer]]:
    question, right = recorded("chat-right")
    topic, long = recorded("chat-long")

    def after_passage(size: int) -> Prompt:
        return Prompt.of(f"{PASSAGE * (size // len(PASSAGE))}\n\n{question.question}")

    return {
        "one right sentence": (question, right),
        "one wrong sentence": recorded("chat-wrong"),
        "200 tokens": (topic, long),
        "2,000 tokens": (topic, repeated(long, 10)),
        "20,000 tokens": (topic, repeated(long, 100)),
        "100 kB prompt": (after_passage(100_000), right),
        "1 MB prompt": (after_passage(1_000_000), right),
    }


if __name__ == "__main__":
    detectors = [load_detector(name) for name in SHIPPED]
    print(f"{'microseconds':20}", *(f"{name:>17}" for name in SHIPPED))
    for case, (prompt, answer) in cases().items():
        number = max(1, 2000 // (len(answer.tokens) + len(prompt.question) // 1000))
        timers = [timeit.Timer(partial(d.detect, prompt, answer), timer=process_time) for d in detectors]
        print(f"{case:20}", *(f"{min(timer.repeat(5, number)) / number * 1e6:17.0f}" for timer in timers))
