"""Recall of the document index, on conversations (MTRAG) and across languages (XQuAD).

    python -m benchmarks.sources.retrieval mtrag.jsonl.gz xquad.jsonl.gz WORK [--part design]

Every passage that some turn was answered from goes into one index, as a file of its own. A third of the
conversations are for design. WORK keeps the indexes between runs.
"""

import argparse
import asyncio
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.verify.search import SearchQuery
from comeagain.runtime.retrieval import DEFAULT_EMBEDDINGS, VectorSearch, open_indexer
from comeagain.sources.index import DocumentIndex

from ..data import read_rows


class Lookup(NamedTuple):
    group: str
    corpus: str
    messages: list[dict[str, str]]
    files: set[str]


def saved(folder: Path, texts: Iterable[str]) -> set[str]:
    folder.mkdir(parents=True, exist_ok=True)
    names = {f"{zlib.crc32(text.encode()):08x}.txt": text for text in texts}
    for name, text in names.items():
        if not (folder / name).exists():
            (folder / name).write_text(text)
    return set(names)


def conversations(path: Path, work: Path, design: bool) -> Iterator[Lookup]:
    history = []
    for row in read_rows(path):
        files, messages = saved(work / "mtrag", row.get("documents") or []), row["messages"]
        in_part = (zlib.crc32(messages[0]["content"].encode()) % 3 == 0) == design
        if in_part and row["category"] in ("answerable", "partial"):
            yield Lookup(
                "MTRAG, first turns" if len(messages) == 1 else "MTRAG, later turns", "mtrag", messages, files
            )
            if len(messages) == 1 and history:
                yield Lookup("MTRAG, after a change of subject", "mtrag", history + messages, files)
            elif len(messages) > 1:
                history = messages[:-1]


def translations(path: Path, work: Path, design: bool) -> Iterator[Lookup]:
    table = read_rows(path)
    english = {row["id"]: row["context"] for row in table if row["lang"] == "en"}
    for row in table:
        language, asked = row["lang"], [{"role": "user", "content": row["question"]}]
        corpora = {"en": english[row["id"]]} | (
            {language: row["context"]} if language in ("th", "zh") else {}
        )
        for corpus, text in corpora.items():
            files = saved(work / corpus, [text])
            # A fixed eighth of the questions for each part keeps the run short.
            if zlib.crc32(row["id"].encode()) % 8 == (0 if design else 1):
                asker = language if language == corpus else "11 other languages"
                yield Lookup(f"XQuAD, {asker} in {corpus}", corpus, asked, files)


async def recall(case: Lookup, index: DocumentIndex, alone: bool) -> float:
    query = SearchQuery.of(Prompt(tuple(Message(each["role"], each["content"]) for each in case.messages)))
    found = await index.search(SearchQuery(query.question) if alone else query, 600)
    return len(case.files & {passage.source for passage in found}) / len(case.files)


async def main(options: argparse.Namespace) -> None:
    work, design = options.work, options.part == "design"
    cases = [*conversations(options.mtrag, work, design), *translations(options.xquad, work, design)]
    (work / f"{options.part}.json").write_text(
        json.dumps([(*case[:3], sorted(case.files)) for case in cases])
    )
    worker = VectorSearch("cpu")

    async def run(job: Any) -> Any:
        return worker(job)

    indexes = {}
    for corpus in dict.fromkeys(case.corpus for case in cases):
        folder = work / f"{corpus}-{Path(options.embeddings).name}"
        open_indexer(folder, options.embeddings, "cpu", print).update(work / corpus)
        indexes[corpus] = DocumentIndex(folder), DocumentIndex(folder, run)
    print("| Share of a turn's passages found | n | Last message, words | Words | Words and meaning |")
    for group in sorted({case.group for case in cases}):
        own = [case for case in cases if case.group == group]
        words, both = indexes[own[0].corpus]
        columns = [
            mean([await recall(case, index, alone) for case in own])
            for index, alone in ((words, True), (words, False), (both, False))
        ]
        print(f"| {group} | {len(own)} | {' | '.join(f'{each:.2f}' for each in columns)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("mtrag", "xquad", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--part", choices=["design", "test"], default="test")
    parser.add_argument("--embeddings", default=DEFAULT_EMBEDDINGS)
    asyncio.run(main(parser.parse_args()))
