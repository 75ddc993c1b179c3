"""Whose word counts: the parts of a request that are evidence, and how much their silence says."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from ..claims import kind_of
from ..prompt import Origin, Passage, Prompt, ToolCall
from ..text import sentences, words
from .statements import key_words

DOCUMENT_WORDS = 40
"""Statements that run on for so long are a document, wherever they stand."""
MATERIAL_WORDS = 5
_SAMPLED = 3000
"""Characters of a long message that are classified, from each of its start, middle and end."""
EARLIEST, LATEST = 4, 12
"""Of each role, the different messages that are classified. Thousands would hold up other requests."""

# What sets a pasted text apart from the words around it: a label, a tag, a fence, quotes or a paragraph.
_SETS_APART = re.compile(r"""(?:[:：>]|```\w*|\"\"\"|---|\n\s*\n|^#+ .*\n)\s*["“«]?\Z""", re.MULTILINE)
_LABEL = re.compile(r"[^.:：]{1,80}[:：]\s")
_DATA = re.compile(r"""["']\s*:\s*["'\d\[{tfn]|^\s*\|.*\|""", re.MULTILINE)

Content = Literal["instructions", "remarks", "document"]


class Given(NamedTuple):
    complete: list[Passage]
    """Supplied for this answer, so a claim that they do not support is unsupported."""
    partial: list[Passage]
    """Earlier turns' tool results, and a fact or two among instructions. Their silence says nothing."""
    material: list[Passage]
    """What the user gave to work on. It never counts against the others."""


def given(prompt: Prompt, trusted: Collection[Origin], searching: bool) -> Given:
    """`searching`: the operator has a source beyond the request."""
    found = Given([*prompt.context] if "context" in trusted else [], [], [])
    latest = max((place for place, each in enumerate(prompt.messages) if each.role == "user"), default=0)
    calls = {call.id: call for message in prompt.messages for call in message.calls}
    classified = _classified(prompt, "system") | _classified(prompt, "user")
    for place, message in enumerate(prompt.messages):
        source, text = f"message {place + 1} ({message.role})", message.text
        alone = not (searching or found.complete or found.partial)
        if message.role not in trusted:
            continue
        if message.role == "tool" and (text := _result(calls.get(message.call_id), text)):
            whole = place >= latest and not message.attachments
            (found.complete if whole else found.partial).append(Passage(text, source, "tool"))
        elif message.role == "system" and text not in classified:
            found.partial.append(Passage(text, source, "system"))
        elif message.role == "system" and (content := content_of(text)) != "instructions":
            (found.complete if content == "document" else found.partial).append(
                Passage(text, source, "system")
            )
        elif message.role == "user" and text in classified and (text := _material(text, alone)):
            found.material.append(Passage(text, source, "user"))
    return found


def holds_evidence(prompt: Prompt, trusted: Collection[Origin]) -> bool:
    """A user's text alone starts no check: most of what people paste is not there to be repeated."""
    return (
        bool(prompt.context and "context" in trusted)
        or ("tool" in trusted and any(message.role == "tool" for message in prompt.messages))
        or (
            "system" in trusted
            and any(content_of(each) != "instructions" for each in _classified(prompt, "system"))
        )
    )


def _classified(prompt: Prompt, role: str) -> set[str]:
    texts = list(dict.fromkeys(message.text for message in prompt.messages if message.role == role))
    return {*texts[:EARLIEST], *texts[-LATEST:]}


def _result(call: ToolCall | None, text: str) -> str:
    """A bare result such as "391" means something only beside its call."""
    if call is None:
        return text.strip()
    arguments = " ".join(re.sub(r"""[{}\[\]"'#]""", "", call.arguments[:200].replace("_", " ")).split())
    return f"# {key_words(call.name)} ({arguments})\n\n{text.strip() or 'Done'}"


def content_of(text: str) -> Content:
    if len(text) > 3 * _SAMPLED:
        middle = (len(text) - _SAMPLED) // 2
        text = "\n".join((text[:_SAMPLED], text[middle : middle + _SAMPLED], text[-_SAMPLED:]))
    return _content(text)


@lru_cache(maxsize=512)
def _content(text: str) -> Content:
    runs = list(_runs(text))
    stated, whole = sum(run.words for run in runs), len(words(text))
    if any(run.words >= DOCUMENT_WORDS or (run.apart and 3 * stated >= whole) for run in runs):
        return "document"
    if 2 * stated >= whole and sum(run.sentences for run in runs) > 1:
        return "document"
    return "remarks" if runs or _DATA.search(text) else "instructions"


def _material(text: str, alone: bool) -> str:
    """What a user merely asserts is not material. Beside the operator's word it must be set apart."""
    if len(text) > 3 * _SAMPLED:
        return text
    runs = list(_runs(text))
    is_task = sum(run.words for run in runs) < len(words(text))
    kept = [
        run
        for run in runs
        if (run.apart and is_task and (alone or run.words >= DOCUMENT_WORDS or run.labelled))
        or (alone and run.words >= DOCUMENT_WORDS)
    ]
    return text[min(run.start for run in runs) : runs[-1].end] if kept else ""


class _Run(NamedTuple):
    start: int
    end: int
    words: int
    sentences: int
    apart: bool
    labelled: bool


def _runs(text: str) -> Iterator[_Run]:
    """Statements in a row. Headings do not end one."""
    run = None
    for start, end in [*sentences(text), (len(text), len(text))]:
        label = _LABEL.match(text, start, end)
        if label and not run and kind_of(text[start : label.end()].strip()) != "claim":
            start = label.end()
        sentence = text[start:end]
        kind = "claim" if _DATA.search(sentence) else kind_of(sentence) if sentence else None
        if kind in ("claim", "action"):
            before = text[max(0, start - 80) : start]
            labelled = before.rstrip().endswith((":", "：", ">", '"""', "```"))
            run = run or _Run(start, end, 0, 0, bool(label or _SETS_APART.search(before)), labelled)
            run = run._replace(end=end, words=run.words + len(words(sentence)), sentences=run.sentences + 1)
        elif run and kind != "heading":
            if run.words >= MATERIAL_WORDS:
                yield run._replace(apart=run.apart or ("\n" in text[run.end : start] and run.start == 0))
            run = None
