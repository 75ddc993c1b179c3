"""The default detector on a model that it was not fitted on: in five languages, thinking, and calling a tool.

python -m benchmarks.detection.live DATA OUT --upstream URL [SET ...]

OUT keeps the backend's replies, so a run that was stopped goes on where it was.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import openai
import typer

from comeagain import Guard, Settings
from comeagain.engine.grading import answers_question
from comeagain.engine.prompt import Prompt
from comeagain.runtime.dialects import Chat
from comeagain.training.evaluation.detection import BASELINES, RANKS, Graded, score_baseline
from comeagain.training.recordings import in_parallel
from comeagain.training.statistics import auroc, estimate, false_alarm_rate, miss_rate

from ..data import read_rows

BRIEF = "Answer in a few words, in the language of the question."
OPEN_ARTICLE = {
    "name": "open_article",
    "description": "Shows the user the encyclopedia article that has this title.",
    "parameters": {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]},
}
LANGUAGES = ("en", "fr", "zh", "ja", "th")
SIZES = {**dict.fromkeys(LANGUAGES, 100), "tools": 64, "thinking": 40, "no-facts": 200, "facts": 200}


class LiveQuestion(NamedTuple):
    question: str
    gold: list[str]
    system: str | None = BRIEF
    options: dict[str, Any] | None = None
    thinks: bool = False

    def request(self, model: str) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": self.question})
        usual = {"temperature": 0, "max_tokens": 24, "logprobs": True, "top_logprobs": RANKS}
        return {"model": model, "messages": messages} | usual | (self.options or {})


def cases(data: Path, name: str) -> Iterator[LiveQuestion]:
    if name.endswith("facts"):
        file = Path(__file__).parent / "prompts" / f"{'not_' * (name == 'no-facts')}factual_test.txt"
        yield from (LiveQuestion(line, [], None) for line in file.read_text("utf-8").splitlines())
    for row in read_rows(data / "questions/mlingconf.jsonl.gz"):
        if row["set"] != "mlingconf-triviaqa" or row["lang"] != (name if name in LANGUAGES else "en"):
            continue
        if name == "tools":
            tools = {"tools": [{"type": "function", "function": OPEN_ARTICLE}], "max_tokens": 64}
            system = "Never reply in words. Call open_article, with the answer to the question as the title."
            yield LiveQuestion(row["question"], row["gold"], system, tools)
        elif name == "thinking":
            yield LiveQuestion(row["question"], row["gold"], options={"max_tokens": 512}, thinks=True)
        elif name in LANGUAGES:
            yield LiveQuestion(row["question"], row["gold"])


async def record(upstream: str, asked: Sequence[LiveQuestion], folder: Path) -> None:
    async with openai.AsyncOpenAI(base_url=f"{upstream}/v1", api_key="unused", timeout=3600) as client:
        model = (await client.models.list()).data[0].id

        async def ask(number: int) -> None:
            if not (path := folder / f"{number}.json").exists():
                request = asked[number].request(model)
                template = {"chat_template_kwargs": {"enable_thinking": asked[number].thinks}}
                reply = await client.chat.completions.create(**request, extra_body=template)
                path.write_text(json.dumps([request, reply.to_dict()]))

        await in_parallel(ask, range(len(asked)), 64, folder.name)


def report(guard: Guard, name: str, asked: Sequence[LiveQuestion], folder: Path) -> None:
    """An answer that was cut off, or that has no score, is left out of the figures of a graded set."""
    graded, scores, flags = [], [], []
    for number, case in enumerate(asked):
        request, reply = json.loads((folder / f"{number}.json").read_text())
        verdict, answer = guard.score(request, reply), Chat(request).read(reply)[0].answer()[0]
        if not case.gold or (verdict.score is not None and not answer.truncated):
            said = " ".join(call.text for call in answer.calls) if name == "tools" else answer.text
            if said or not case.gold:
                wrong = not answers_question(said, case.gold, case.question)
                graded.append(
                    Graded(Prompt.of(case.question), answer.calls[0] if name == "tools" else answer, wrong)
                )
                scores.append(verdict.score)
                flags.append(bool(verdict.flagged))
    if not asked[0].gold:
        print(f"| {name} | {len(asked)} | {scores.count(None)} not scored | {sum(flags)} flagged |")
        return
    labels = [each.wrong for each in graded]
    baselines = [[-BASELINES["mean logprob"](each.answer)[0] for each in graded]]
    baselines += [score_baseline(BASELINES[each], graded, ()).scores for each in ("four features", "WEPR")]
    cells = [name, f"{len(graded)} of {len(asked)}", sum(labels), estimate(auroc, labels, scores)]
    cells += [f"{auroc(labels, each):.2f}" for each in baselines]
    cells += [f"{false_alarm_rate(labels, flags):.0%}", f"{1 - miss_rate(labels, flags):.0%}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(
    data: Path,
    out: Path,
    sets: Annotated[list[str] | None, typer.Argument()] = None,
    upstream: str = "http://127.0.0.1:8000",
) -> None:
    print("| Set | Answers | Wrong | default | Mean | Four | WEPR | Flagged: right | wrong |")
    with Guard(Settings(evidence="off")) as guard:
        for name in sets or SIZES:
            asked, folder = list(islice(cases(data, name), SIZES[name])), out / name
            folder.mkdir(parents=True, exist_ok=True)
            if len(list(folder.iterdir())) < len(asked):
                asyncio.run(record(upstream, asked, folder))
            report(guard, name, asked, folder)


if __name__ == "__main__":
    typer.run(main)
