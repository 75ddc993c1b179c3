"""Parses talks, and generates labelled examples from them.

A talk is a conversation template with slots, each of which has several options. An answer is wrong where its
option differs from the conversation's. `talks/README.md` describes the format.
"""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...engine.errors import ComeAgainError
from ...engine.prompt import Message, Passage, Prompt, ToolCall
from ...engine.text import sentences
from .examples import (
    CONTRADICTED,
    NO_CLAIM,
    OUTSIDE,
    RIGHT,
    SUPPORTED,
    UNKNOWN,
    UNSUPPORTED,
    Example,
    Labelled,
    SpanLabel,
)
from .slips import with_slip

SLIPPED = 0.35
"""The share of examples whose wrong answer comes from altering a number, and not from swapping options."""
BUILT_IN = Path(__file__).with_name("talks")

Picks = Mapping[str, int]
"""Maps each slot's name to the index of its chosen option."""

_SLOT = re.compile(r"«(\w+|[!+]):([^«»\n]*)»")
_SLOT_OR_MARK = re.compile(rf"{_SLOT.pattern}|[⟦⟧⟪⟫]")
_PART = re.compile(
    r"^--- (system|user|assistant|tool|document|answer|answer \S+|call \S+)[ \t]*$", re.MULTILINE
)


@dataclass(frozen=True)
class Talk:
    """A template for a conversation and its answer, with slots such as `«name:option¦option»`."""

    name: str
    kind: str
    language: str
    parts: Sequence[tuple[str, str]]
    """The role and text of each part before the answer."""
    answer: str
    tool: str
    sizes: Mapping[str, int]
    """The number of options in each slot. A `!` or `+` slot is named by its sign and its offset."""

    def right_picks(self, rng: random.Random) -> dict[str, int]:
        """Choose a random option for each named slot, and the first, right option for `!` and `+` slots."""
        return {name: 0 if name[0] in "!+" else rng.randrange(size) for name, size in self.sizes.items()}

    def prompt(self, picks: Picks) -> Prompt:
        """Render the conversation with the chosen options."""
        messages, documents = [], []
        for role, template in self.parts:
            text = _SLOT.sub(lambda slot: slot[2].split("¦")[picks[slot[1]]], template)
            if role == "document":
                documents.append(Passage(text, f"document {len(documents) + 1}", "system"))
            elif role.startswith("call "):
                messages.append(Message("assistant", "", (ToolCall(role[5:], text, str(len(messages))),)))
            else:
                messages.append(Message(role, text, call_id=str(len(messages) - 1) if role == "tool" else ""))
        return Prompt(tuple(messages), documents=tuple(documents))

    def labelled(self, picks: Picks, said: Picks) -> Labelled:
        """Render the answer with the options `said`, labelled against the conversation under `picks`."""
        text, position, opened = "", 0, 0
        marks, slots = [], []
        for match in _SLOT_OR_MARK.finditer(self.answer):
            text += self.answer[position : match.start()]
            position = match.end()
            if match[0] in "⟦⟪":
                opened = len(text)
            elif match[0] in "⟧⟫":
                marks.append(SpanLabel(opened, len(text), NO_CLAIM if match[0] == "⟧" else OUTSIDE))
            else:
                name, options = _name(match), match[2].split("¦")
                words = options[said[name]]
                if words.strip():
                    start = len(text) + len(words) - len(words.lstrip())
                    is_right = words == options[picks[name]] and (name[0] in "!+" or name in self._given)
                    classes = SUPPORTED if is_right else self._fault(name, picks)
                    slots.append(SpanLabel(start, start + len(words.strip()), classes))
                text += words
        text += self.answer[position:]
        claims = [
            SpanLabel(start, end, SUPPORTED)
            for start, end in sentences(text)
            if any(start < slot.end and slot.start < end for slot in slots)
        ]
        return Labelled(text, [SpanLabel(0, len(text), RIGHT), *claims, *marks, *slots], self.tool)

    def mistaken(self, picks: Picks, count: int, rng: random.Random) -> Labelled | None:
        """Return the answer with up to `count` wrong slots, or None if no slot can be wrong under `picks`."""
        wrong: dict[str, list[int]] = {}
        for slot in _SLOT.finditer(self.answer):
            name, options = _name(slot), slot[2].split("¦")
            others = [i for i, words in enumerate(options) if words.strip() and words != options[picks[name]]]
            if others:
                wrong[name] = others
        names = rng.sample(list(wrong), min(count, len(wrong)))
        return (
            self.labelled(picks, {**picks, **{name: rng.choice(wrong[name]) for name in names}})
            if names
            else None
        )

    def _fault(self, name: str, picks: Picks) -> frozenset[str]:
        """Return a wrong slot's class: contradicted if the conversation states the fact, else unsupported."""
        is_stated = name[0] == "!" or any(
            options[picks[name]].strip() for options in self._given.get(name, ())
        )
        return CONTRADICTED if is_stated else UNSUPPORTED

    @cached_property
    def _given(self) -> dict[str, list[list[str]]]:
        """For each slot name, the options at each place where it occurs in the conversation."""
        given: dict[str, list[list[str]]] = {}
        for _, text in self.parts:
            for name, options in _SLOT.findall(text):
                given.setdefault(name, []).append(options.split("¦"))
        return given

    def without_tools(self, picks: Picks) -> Example:
        """Return the same answer without its tool calls, so facts from the tools are unsupported."""
        bare = replace(self, parts=[part for part in self.parts if part[0] in ("system", "user")][:2])
        answer = bare.labelled(picks, picks)
        known = [label for label in answer.labels if label.classes in (NO_CLAIM, UNSUPPORTED)]
        labels = [SpanLabel(0, len(answer.text), UNKNOWN), *known]
        return Example(bare.prompt(picks), [answer._replace(labels=labels)])


def _name(slot: re.Match[str]) -> str:
    return f"{slot[1]}{slot.start()}" if slot[1] in "!+" else slot[1]


def read_talks(text: str, file: str) -> list[Talk]:
    talks = []
    for block in re.split(r"(?m)^=== ", text)[1:]:
        header, *rest = _PART.split(block)
        try:
            talks.append(_talk(header, list(zip(rest[::2], map(str.strip, rest[1::2]), strict=True))))
        except ValueError as error:
            raise ComeAgainError(
                f"{file}, talk {header.partition('|')[0].strip()[:60]!r}: {error}."
            ) from None
    return talks


def talks_in(folder: Path) -> list[Talk]:
    files = sorted(folder.glob("*.txt"))
    return [talk for file in files for talk in read_talks(file.read_text("utf-8"), file.name)]


def _talk(header: str, parts: list[tuple[str, str]]) -> Talk:
    if header.count("|") != 2:
        raise ValueError("its first line is not `=== id | kind | language`")
    if [role.startswith("answer") for role, _ in parts] != [*[False] * (len(parts) - 1), True]:
        raise ValueError("it needs one `--- answer`, as its last part")
    sizes: dict[str, int] = {}
    for role, text in parts:
        if re.search("[«»¦]", _SLOT.sub("", text)):
            raise ValueError("a slot is not `«name:option¦option»` on one line")
        for slot in _SLOT.finditer(text):
            name, size = _name(slot), slot[2].count("¦") + 1
            if name not in sizes and role.startswith("answer") != (slot[1] in "!+"):
                raise ValueError(f"the slot {slot[1]} cannot first stand in the part `{role}`")
            if sizes.setdefault(name, size) != size:
                raise ValueError(f"the slot {name} has {sizes[name]} options, and later {size}")
    name, kind, language = map(str.strip, header.split("|"))
    *before, (role, answer) = parts
    return Talk(name, kind, language, before, answer, role.partition(" ")[2], sizes)


@dataclass
class TalkSource:
    """Draws a conversation with two answers that differ in a few slots, so each step sees a contrast."""

    talks: Sequence[Talk]

    def draw(self, rng: random.Random) -> Example:
        talk = rng.choice(self.talks)
        picks = talk.right_picks(rng)
        if talk.kind == "action" and not talk.tool and rng.random() < 0.08:
            return talk.without_tools(picks)
        right = talk.labelled(picks, picks)
        first = talk.mistaken(picks, 1, rng) if rng.random() < 0.3 else right
        second = talk.mistaken(picks, rng.choice((1, 2, 2, 3, 4)), rng)
        if rng.random() < SLIPPED:
            second = with_slip(right, rng) or second
        answers = {each.text: each for each in (first or right, second) if each and each.text.strip()}
        return Example(talk.prompt(picks), list(answers.values()) or [right])


def pairs_of(talks: Sequence[Talk], rng: random.Random) -> list[Example]:
    """Make an example from each talk: a right answer and, if it has slots, a copy with one mistake."""
    examples = []
    for talk in talks:
        picks = talk.right_picks(rng)
        answers = (talk.labelled(picks, picks), talk.mistaken(picks, 1, rng))
        examples.append(Example(talk.prompt(picks), list(filter(None, answers))))
    return examples
