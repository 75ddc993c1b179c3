"""What the sentence network learns from: model-written examples, public text, and mixtures of both."""

import random
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from comeagain.engine.claims.kinds import edges
from comeagain.engine.text import sentences

from ..data import read_rows

WRITTEN = Path(__file__).with_name("examples")
TEST_ARTICLES = 6
UNSPACED = ("zh", "ja", "th")
FACTUAL = "fact polar follow-up"
TRIVIA_ROWS = 2500
BARE = ("{}", "{}.", '"{}"', "Answer: {}", "Answer: {}.", "answer: {}")
FRAMES = (
    "It was {}.",
    "It is {}.",
    "It's {}.",
    "That would be {}.",
    "The answer is {}.",
    "I think it is {}.",
)
SHORT_ASIDE = 60
TURNS = {
    "en": ("but", "but", "but I know", "but I do know that", "but I believe", "but I think", "though",
           "although"),
    "de": ("aber",), "es": ("pero", "pero sé que"), "fr": ("mais", "mais je sais que"), "it": ("ma",),
    "nl": ("maar",), "pt": ("mas",), "ru": ("но",),
}  # fmt: skip


class ClaimExample(NamedTuple):
    task: str
    labels: str
    """Any one of these is right."""
    text: str
    language: str = "en"


def written(task: str, path: Path) -> list[ClaimExample]:
    examples, labels = [], ""
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("["):
            labels = line.strip("[]")
        elif line and not line.startswith("#"):
            language, _, texts = line.partition(" ")
            examples += [
                ClaimExample(task, labels, text.replace("\\n", "\n"), language) for text in texts.split(" | ")
            ]
    return examples


def our_own(rng: random.Random) -> list[ClaimExample]:
    """A pattern is drawn from more often the more choices it has."""
    every = [each for path in sorted(WRITTEN.glob("*.txt")) for each in written(path.stem.rstrip("s"), path)]
    topics: dict[str, list[str]] = defaultdict(list)
    for each in every:
        topics[each.language] += [each.text] * (each.labels == "topic")

    def drawn(pattern: ClaimExample) -> ClaimExample:
        text = re.sub(r"\{([^{}]*/[^{}]*)\}", lambda choice: rng.choice(choice[1].split("/")), pattern.text)
        text = re.sub(r"(?<![a-z])@", lambda _: rng.choice(topics[pattern.language] or ["@"]), text)
        return pattern._replace(text=text[0].upper() + text[1:])

    kept = [each for each in every if each.labels != "topic"]
    return [
        drawn(each) if "{" in each.text else each
        for each in kept
        for _ in range(1 + 2 * each.text.count("/"))
    ]


def split(text: str) -> list[str]:
    return [text[start:end] for start, end in sentences(text)]


def xquad(data: Path, test: bool) -> list[dict[str, Any]]:
    every = read_rows(data / "questions/xquad.jsonl.gz")
    kept_back = sorted({row["category"] for row in every})[-TEST_ARTICLES:]
    return [row for row in every if (row["category"] in kept_back) == test]


def prompts(data: Path, name: str, test: bool) -> list[dict[str, Any]]:
    """Every other row is kept back."""
    return read_rows(data / f"prompts/{name}.jsonl.gz")[test::2]


def public(data: Path, rng: random.Random) -> Iterator[ClaimExample]:
    """Labelled by where it stands: an encyclopedia's sentences are claims, and a quiz asks for facts."""
    passages = xquad(data, test=False)
    for language, context in dict.fromkeys((row["lang"], row["context"]) for row in passages):
        found = [sentence for sentence in split(context) if 20 < len(sentence) < 300]
        yield from (ClaimExample("sentence", "claim", each, language) for each in found[:4])
    for row in passages:
        yield ClaimExample("request", "fact", row["question"], row["lang"])
        if rng.random() < 0.2:
            yield ClaimExample("sentence", "question", row["question"], row["lang"])
        if rng.random() < 0.5:
            yield ClaimExample("sentence", "phrase claim", row["gold"][0], row["lang"])
    for row in rng.sample(read_rows(data / "halueval_qa.jsonl"), 1500):
        yield ClaimExample("request", "fact polar", edges(row["question"]))
        if len(row["hallucinated_answer"]) > 12:
            yield ClaimExample("sentence", "claim phrase", row["hallucinated_answer"])
    for row in rng.sample(read_rows(data / "popqa.jsonl"), 1000):
        yield ClaimExample("sentence", "phrase", row["answer"][-1] + rng.choice(("", ".")))
        if rng.random() < 0.4:
            yield ClaimExample("request", "fact", row["question"])
    # A title can read like anything, so the frame of a reply must decide.
    for row in read_rows(data / "triviaqa.jsonl")[:TRIVIA_ROWS]:
        name = row["answer"] if not row["answer"].isupper() else row["answer"].title()
        yield ClaimExample("sentence", "phrase claim", rng.choice(BARE).format(name))
        if rng.random() < 0.3:
            yield ClaimExample("sentence", "claim", rng.choice(FRAMES).format(name))
        if rng.random() < 0.4:
            yield ClaimExample("request", "fact", edges(row["question"]))
    for row in read_rows(data / "halueval_general.jsonl"):
        # Courtesy stands at an answer's ends, and speaks in the first person.
        middle = [
            each for each in split(row["chatgpt_response"])[1:-1] if each[0].isalpha() and each.endswith(".")
        ]
        if middle := [each for each in middle if not re.search(r"\b(?:I|[Ww]e|me|us|[Pp]lease)\b", each)]:
            yield ClaimExample("sentence", "claim", rng.choice(middle))
    for name, most in (("banking77", 500), ("mtrag", 333)):
        for row in rng.sample(prompts(data, name, test=False), most):
            if row["category"] != "conversational":
                yield ClaimExample("request", FACTUAL, edges(row["messages"][-1]["content"]))
    for row in prompts(data, "arena_hard", test=False):
        if label := {"creative_writing": "free", "math": "fact polar"}.get(row["category"]):
            yield ClaimExample("request", label, edges(row["messages"][-1]["content"]))


def from_templates(rng: random.Random, count: int) -> Iterator[ClaimExample]:
    templates = tomllib.loads((WRITTEN / "templates.toml").read_text("utf-8"))

    def fill(pattern: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda slot: fill(rng.choice(templates["slots"][slot[1]])), pattern)

    for name, labels in (("factual", FACTUAL), ("not_factual", "free")):
        yield from (ClaimExample("request", labels, fill(rng.choice(templates[name]))) for _ in range(count))


def mixtures(
    own: list[ClaimExample], public: list[ClaimExample], rng: random.Random
) -> Iterator[ClaimExample]:
    """Variants, which teach what does not change a label: case, a greeting, another topic, a pasted text."""
    pool: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in own:
        pool[each.language, f"{each.task} {each.labels}"].append(each.text)
    material = [each.text for each in public if each[:2] == ("sentence", "claim") and each.language == "en"]
    questions = [each.text for each in public if each[:2] == ("request", "fact") and each.language == "en"]

    def pick(language: str, *kinds: str) -> str:
        return rng.choice(pool[language, rng.choice(kinds)] or [""])

    topics: dict[str, list[str]] = defaultdict(list)
    for each in (*own, *public):
        if each.labels == "claim":
            spaced = each.language not in UNSPACED
            topics[each.language] += re.findall(r"\b[^\W\d]{5,}" if spaced else r"[^\W\d]{2,3}", each.text)

    def on_another_topic(text: str, language: str) -> str:
        """What a sentence is about says little of what it does."""
        gap = "" if language in UNSPACED else " "
        parts = text.split(" ") if gap else list(text)
        place = rng.randint(len(parts) // 2, max(len(parts) - 1, 0))
        return gap.join([*parts[:place], *rng.choices(topics[language], k=rng.randint(1, 3)), *parts[place:]])

    def joined(first: str, second: str) -> str:
        return f"{first.rstrip('.!。！:：')}{rng.choice((', ', ', ', ' '))}{second[:1].lower()}{second[1:]}"

    for task, labels, text, language in own:
        language = language.replace("any", "en")
        yield ClaimExample(
            task,
            labels,
            rng.choice((text.lower(), text.rstrip(".!?。！？ "), text[:1].upper() + text[1:])),
            language,
        )
        if task == "sentence" and labels in ("claim", "action"):
            yield ClaimExample(task, labels, joined(pick(language, "sentence phrase"), text), language)
        elif task == "sentence" and labels not in ("yes", "no", "phrase"):
            yield ClaimExample(
                task, labels, joined(pick(language, "sentence courtesy", "sentence phrase"), text), language
            )
        if (
            labels == "abstention"
            and len(text) < SHORT_ASIDE
            and (stated := pick(language, "sentence claim"))
        ):
            # Without a comma the sentence is read whole, and what it does state must win.
            turn = f"{text.rstrip('.!。！')} {rng.choice(TURNS.get(language, ('',)))}"
            yield ClaimExample(task, "claim", f"{turn} {stated[:1].lower()}{stated[1:]}", language)
        if (
            labels not in ("yes", "no", "phrase", "follow-up")
            and task != "field"
            and len(text) > 16 - 10 * (" " not in text)
        ):
            yield ClaimExample(task, labels, on_another_topic(text, language), language)
        if task == "request" and labels != "follow-up":
            yield ClaimExample(task, labels, f"{pick(language, 'sentence courtesy')} {text}", language)
            if language == "en" and labels != "polar" and len(text) > 24:
                pasted = " ".join(rng.sample(material, rng.choice((1, 2, 5))))
                if labels == "free" and rng.random() < 0.4:
                    talk = f"User: {rng.choice(questions)}\nAssistant: {rng.choice(material)[:80]}"
                    yield ClaimExample(task, labels, edges(f"{text}\n\n{talk}"))
                yield ClaimExample(
                    task, labels, edges(rng.choice((f"{text}\n\n{pasted}", f"{pasted}\n\n{text}")))
                )
