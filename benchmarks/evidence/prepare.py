"""Writes the public sets that the shipped checker trains on as tables for `comeagain train`.

    python -m benchmarks.evidence.prepare DATA OUT

`OUT/dev` gets the rows that are held out for choosing. No test set's answers or labels are used here.
"""

import gzip
import json
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from comeagain.engine.prompt import Prompt
from comeagain.engine.text import sentences
from comeagain.training.checker.talk import BUILT_IN, talks_in

from .statements import statement

Json = dict[str, Any]

SQUAD_TEST_ARTICLES = 6
GROUNDED = "supported|no_claim"
WRONG = "unsupported|contradicted"
ANY = f"{GROUNDED}|outside|{WRONG}"


def rows_of(path: Path) -> list[Json]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.split(b"\n") if line.strip()]


def passages_of(row: Json) -> list[str]:
    return [row["context"]] if isinstance(row["context"], str) else row["context"]


def request(question: str, passages: Sequence[str]) -> Json:
    """The passages go where apps put them: beside the messages, in the system's or in the user's."""
    text = "\n\n".join(passages)
    layout = zlib.crc32(text.encode()) % 4
    if layout == 0:
        messages = [("system", f"Use this material.\n\n{text}"), ("user", question)]
    elif layout == 1 and question:
        messages = [("user", f"{text}\n\n{question}")]
    else:
        return {"question": question, "context": list(passages)}
    return {"messages": [{"role": role, "content": content} for role, content in messages]}


def answered(asked: Json, answer: str, rest: str, *spans: Json) -> Json:
    """`rest` is the label of all that no span covers."""
    return asked | {"answer": answer, "spans": [span(0, len(answer), rest), *spans]}


def span(start: int, end: int, label: str, somewhere: bool = False) -> Json:
    return {"start": start, "end": end, "label": label, "somewhere": somewhere}


def claim(asked: Json, answer: str, label: str) -> Json:
    """An answer with one label for all of it."""
    if label == "supported":
        return answered(asked, answer, label)
    return answered(asked, answer, ANY, span(0, len(answer), label, somewhere=True))


def ragtruth(data: Path, held_out: bool) -> Iterator[Json]:
    for row in rows_of(data / "training/ragtruth_train.jsonl.gz"):
        if (int(row["source_id"]) % 12 == 0) == held_out and row.get("quality", "good") == "good":
            kinds = {
                "contradicted" if "Conflict" in each else "unsupported" for each in row.get("span_types", ())
            }
            spans = [span(start, end, "|".join(kinds) or WRONG) for start, end in row.get("spans", ())]
            asked = request(row.get("question", ""), passages_of(row))
            yield answered(asked, row["answer"], GROUNDED, *spans)


def ragbench(data: Path) -> Iterator[Json]:
    """Only short contexts, which cost least. A wrong sentence is wrong somewhere."""
    for row in rows_of(data / "training/ragbench.jsonl.gz"):
        is_kept = row["task"] != "expertqa" and len("".join(passages_of(row))) < 3500
        if is_kept and (row["wrong"] or zlib.crc32(row["question"].encode()) % 2) and row["answer"].strip():
            spans = [span(start, end, WRONG, somewhere=True) for start, end in row.get("spans", ())]
            if bool(spans) == row["wrong"]:
                yield answered(request(row["question"], passages_of(row)), row["answer"], GROUNDED, *spans)


def quintd(data: Path) -> Iterator[Json]:
    """Its labels are noisy. Words are wrong where the person and GPT-4 agree, and unknown where not."""
    for row in rows_of(data / "training/quintd.jsonl.gz"):
        if row["labeller"] == "people" and row["task"] in ("gsmarena", "wikidata", "ice_hockey"):
            people, model = row.get("spans", []), row.get("model_spans", [])
            disputed = [span(*each, ANY) for each in (*people, *model, *row.get("misleading_spans", ()))]
            shared = ((max(a, c), min(b, d)) for a, b in people for c, d in model)
            agreed = [span(start, end, WRONG) for start, end in shared if start < end]
            asked = request("Describe this data.", [str(row["context"])])
            yield answered(asked, row["answer"], GROUNDED, *disputed, *agreed)


def vitaminc(data: Path) -> Iterator[Json]:
    """Three pages' sentences share a request, as retrieved passages do."""
    labels = {"supports": "supported", "refutes": "contradicted", "not enough info": "unsupported"}
    claims = defaultdict(list)
    for row in rows_of(data / "evidence/vitaminc.jsonl.gz"):
        if row["split"] == "train":
            claims[_detokenised(row["context"])].append(row)
    contexts = random.Random(0).sample(list(claims), min(len(claims), 12000))
    for start in range(0, len(contexts), 3):
        group = contexts[start : start + 3]
        asked = request("", [f"{claims[context][0]['title']}: {context}" for context in group])
        for row in (row for context in group for row in claims[context]):
            yield claim(asked, _detokenised(row["answer"]), labels[row["label"]])


def _detokenised(text: str) -> str:
    for spaced in (" .", " ,", " )", " 's", " %", " ;", " :", "( ", "$ "):
        text = text.replace(spaced, spaced.strip())
    return text


def claims_of(rows: Iterable[Json]) -> Iterator[Json]:
    for row in rows:
        if len("".join(passages_of(row))) < 2500:
            asked = request(row.get("question", ""), passages_of(row))
            yield claim(asked, row["answer"], WRONG if row["wrong"] else "supported")


def short_answers(data: Path, in_english: bool) -> Iterator[Json]:
    """SQuAD and XQuAD. A wrong answer is from the passage too, but answers another question, or none."""
    squad = _squad(data)
    titles = {row["title"] for row in squad}
    asks = defaultdict(list)
    for row in squad:
        if in_english and row["answers"]:
            asks[row["context"]].append((row["question"], row["answers"][0]["text"]))
    xquad = [row for row in rows_of(data / "questions/xquad.jsonl.gz") if row["category"] in titles]
    english = {row["id"]: row["context"] for row in xquad if row["lang"] == "en"}
    for row in () if in_english else xquad:
        is_across = zlib.crc32(row["context"].encode()) % 3 == 0
        asks[english[row["id"]] if is_across else row["context"], row["lang"]].append(
            (row["question"], row["gold"][0])
        )
    rng = random.Random(0)
    for key, own in asks.items():
        for question, gold in own:
            asked = request(question, [key if isinstance(key, str) else key[0]])
            others = [other for _, other in own if other not in gold and gold not in other]
            if others:
                yield answered(asked, gold, "supported")
                yield answered(asked, rng.choice(others), WRONG)


def unanswerable(data: Path) -> Iterator[Json]:
    """SQuAD's questions that the passage seems to answer and does not, among as many that it does."""
    for row in _squad(data):
        if given := _given(row):
            asked = request(row["question"], [row["context"]])
            yield answered(asked, given, "supported" if row["answers"] else WRONG)


def statements(data: Path, held_out: bool) -> Iterator[Json]:
    """SQuAD's answers as sentences. Half of the right ones get a twin with another question's answer."""
    by_passage = defaultdict(list)
    for row in _squad(data):
        if _given(row) and (zlib.crc32(row["context"].encode()) % 10 == 0) == held_out:
            by_passage[row["context"]].append(row)
    rng = random.Random(0)
    for passage, rows in by_passage.items():
        for row in rows:
            if sentence := statement(row["question"], _given(row)):
                asked = request(row["question"], [passage])
                yield claim(asked, sentence, "supported" if row["answers"] else WRONG)
                if row["answers"] and (rivals := _rivals(row, rows)) and rng.random() < 0.5:
                    yield claim(asked, str(statement(row["question"], rng.choice(rivals))), WRONG)


def _squad(data: Path) -> list[Json]:
    """SQuAD's rows, without the articles that are kept for testing."""
    rows = rows_of(data / "squad_v2_dev_half.jsonl")
    titles = sorted({row["title"] for row in rows})[:-SQUAD_TEST_ARTICLES]
    return [row for row in rows if row["title"] in titles]


def _given(row: Json) -> str:
    """A SQuAD question's answer or, if it has none, the words that seem to answer it."""
    given = row["answers"] or row.get("plausible_answers")
    return given[0]["text"].strip() if given else ""


def _rivals(row: Json, others: Iterable[Json]) -> list[str]:
    """The answers to other questions that look like this one's, and share no word with it."""

    def shape(text: str) -> tuple[bool, bool]:
        return any(map(str.isdigit, text)), text.removeprefix("the ")[:1].isupper()

    gold = {word for each in row["answers"] for word in each["text"].lower().split()}
    alike = (text for text in map(_given, others) if shape(text) == shape(_given(row)))
    return [text for text in alike if gold.isdisjoint(text.lower().split())]


def refchecker(data: Path) -> Iterator[Json]:
    """Seven models' own mistakes. Passages that RAGTruth's test split has too are left out."""
    tested = {
        each[:80] for row in rows_of(data / "evidence/ragtruth_test.jsonl.gz") for each in passages_of(row)
    }
    for row in rows_of(data / "evidence/refchecker.jsonl.gz"):
        passages, answer = passages_of(row), row["answer"].strip()
        if answer and len("".join(passages)) < 3500 and tested.isdisjoint(each[:80] for each in passages):
            asked = request(row["question"], passages)
            yield claim(asked, answer, WRONG) if row["wrong"] else answered(asked, answer, GROUNDED)


def general(data: Path) -> Iterator[Json]:
    """Answers from general knowledge, after a conversation about something else, or with none before them."""
    rng = random.Random(0)
    talks = [talk for talk in talks_in(BUILT_IN / "train") if len(str(talk.parts)) < 1200]
    personas = [talk for talk in talks if talk.kind == "persona"]

    def after(prompt: Prompt, question: str) -> Json:
        system = [
            {"role": "system", "content": each.text} for each in prompt.messages if each.role == "system"
        ]
        return {"messages": [*system, {"role": "user", "content": question}]}

    for row in rows_of(data / "evouna_triviaqa.jsonl"):
        talk = rng.choice(rng.choice((personas, talks)))
        asked = after(talk.prompt(talk.right_picks(rng)), row["question"])
        for answer in filter(
            None, (str(row.get(f"answer_{name}") or "").strip() for name in ("fid", "gpt35", "gpt4"))
        ):
            yield answered(asked, answer, "outside|no_claim")
    for row in rows_of(data / "halueval_general.jsonl"):
        question, answer, talk = row["user_query"], row["chatgpt_response"], rng.choice(personas)
        if row["hallucination"] == "no" and answer.strip():
            asked = after(talk.prompt(talk.right_picks(rng)) if rng.random() < 0.6 else Prompt(()), question)
            has_material = len(sentences(question)) > 1
            yield answered(asked, answer, "outside|no_claim" + "|supported" * has_material)


def main(data: Path, out: Path) -> None:
    summedits = rows_of(data / "evidence/summedits.jsonl.gz")
    tables = {
        "ragtruth": ragtruth(data, False),
        "ragbench": ragbench(data),
        "quintd": quintd(data),
        "vitaminc": vitaminc(data),
        "claims": claims_of(
            [
                *rows_of(data / "evidence/factcg.jsonl.gz"),
                *rows_of(data / "training/attributionbench.jsonl.gz"),
            ]
        ),
        "summedits": claims_of(row for row in summedits if row["split"] == "test"),
        "squad": short_answers(data, True),
        "xquad": short_answers(data, False),
        "unanswerable": unanswerable(data),
        "statements": statements(data, False),
        "refchecker": refchecker(data),
        "general": general(data),
        "dev/statements": statements(data, True),
        "dev/ragtruth": ragtruth(data, True),
    }
    (out / "dev").mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        lines = [
            json.dumps(row)
            for row in rows
            if all(s["start"] < s["end"] <= len(row["answer"]) for s in row["spans"])
        ]
        (out / f"{name}.jsonl").write_text("\n".join(lines))
        print(f"{name}: {len(lines):,} answers")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
