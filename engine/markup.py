"""Finds markup in an answer: Markdown, and each model family's tags around reasoning and tool calls."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from .text import Range, between, stripped

_TAG = r"(?:\w{1,12}:)?(?:think|thinking|thought|reasoning)"
_HARMONY_TURN = r"(?:<\|end\|>)?(?:<\|start\|>assistant)?"
_OPENINGS = (
    *("[THINK]", "◁think▷", "<|START_THINKING|>", "<|begin_of_thought|>", "<|channel>thought"),
    *("<|channel|>analysis", "<|start|>assistant<|channel|>analysis", "Here is my thought process:"),
)
_REASONING_START = re.compile(
    rf"\s*+(?:<{_TAG}>|(?:{'|'.join(map(re.escape, _OPENINGS))})(?:<\|message\|>)?)"
)
REASONING_END = re.compile(
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<channel\|>|Here is my response:"
    rf"|{_HARMONY_TURN}(?:<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
    r"|(?=<\|channel\|>commentary))"
)
# If the chat template opens the reasoning, the text has only the closing tag. A quoted tag does not count.
_LONE_END = re.compile(
    r"(?<![`'\"“])(?:</(?:\w{1,12}:)?think>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>)"
)
_ANY_START = re.compile(r"<(?:\w{1,12}:)?think>|\[THINK\]|◁think▷|```")
_GLUED = re.compile(r"\s*+analysis(.*?)assistant(?:final|(?=commentary to=))", re.DOTALL)
"""gpt-oss's reasoning, as it arrives from a server that drops special tokens."""
_ANSWER_START = re.compile(r"\s*+(?:<(?:answer|response|\|START_RESPONSE\||\|begin_of_solution\|)>\s*+)?")

_CALL_START = re.compile(
    r"(?<!`)(?:<[|｜]?(?:\w{1,12}[:_])?(?:tool|function)[_▁]calls?(?:[_▁](?:section_)?begin)?[|｜]?>"
    r"|<\|python_tag\|>|\[TOOL_CALLS\]|<(?=function=)|functools(?=\[\{)|(?:<\|channel\|>)?commentary (?=to=))"
)
_CALL_END = re.compile(
    r"</(?:\w{1,12}[:_])?(?:tool_calls?|function(?:_calls?)?)>|<tool_call\|>|<end_function_call>"
    r"|<[|｜](?:tool[_▁]calls?[_▁](?:section_)?end|call|eom_id)[|｜]>"
)
_CLOSINGS = re.compile(rf"(?:\s*+(?:```|{_CALL_END.pattern}))*+")
_NAMED_CALL = re.compile(
    r"\s*+(?:function<｜tool▁sep｜>|<?function=|<invoke name=\"|to=|call:)?(?:functions\.)?([\w.-]{1,128}+)"
    r"(?:\[ARGS\]|\"?>|:\d++|<[|｜][^<>]{1,40}+>|```|json|\s)*+(?=[{(<])"
)
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*+:\s*+')
_BARE_CALL = re.compile(
    r'\s*+(?=\{\s*+"name"\s*+:\s*+"[\w.-]++"\s*+,\s*+"(?:arguments|parameters)"\s*+:\s*+\{)'
)
_NAME = re.compile(r'"name"\s*+:\s*+"([^"]{1,128}+)"')
_BETWEEN_CALLS = re.compile(r"[\s,;\[\]]*+")
_MARKDOWN = re.compile(
    r"^[ \t]*+(?:(?:[-+*]|#{1,6}|\d{1,2}[.)])[ \t]++|>[ \t]*+)++(?:\[[ x]\] )?"
    r"|(?<![^\W_])(?<![*_])[*_]++(?=\S)|(?<=[^\s*_])[*_]++(?![^\W_])|\*\*++|`++|~~|\||<br ?/?>"
    r"|!?\[(?=[^\[\]\n]{0,400}+\]\()|\]\([^()\s]{0,2000}+\)",
    re.MULTILINE,
)
_JSON = json.JSONDecoder(strict=False)


class Reasoning(NamedTuple):
    """Where inline reasoning stands in a text."""

    start: int
    end: int
    answer: int | None
    """Where the answer starts. None while the reasoning is not closed."""


class InlineCall(NamedTuple):
    """A tool call that is written in the answer's text, with the range of its arguments."""

    name: str
    arguments: Range


def without_markdown(text: str, start: int, end: int) -> list[Range]:
    """The parts of `text[start:end]` that hold words, without Markdown's marks and links' addresses."""
    marks = _MARKDOWN.finditer(text, max(0, start - 8), end + 2400)
    parts = between((mark.span() for mark in marks), start, end)
    return [stripped(text, first, last) for first, last in parts if any(map(str.isalnum, text[first:last]))]


def find_reasoning(text: str, start: int = 0) -> Reasoning | None:
    """Find reasoning that the backend left in `text[start:]`, such as a `<think>` block."""
    if opening := _REASONING_START.match(text, start):
        closing = REASONING_END.search(text, opening.end())
        if closing is None:
            return Reasoning(opening.end(), len(text), None)
        return Reasoning(opening.end(), closing.start(), _skip(_ANSWER_START, text, closing.end()))
    if glued := _GLUED.match(text, start):
        return Reasoning(*glued.span(1), glued.end())
    if ("think" in text or "THINK]" in text or "<|" in text) and (closing := _LONE_END.search(text, start)):
        answer = _skip(_ANSWER_START, text, closing.end())
        if answer < len(text) and not _ANY_START.search(text, start, closing.start()):
            return Reasoning(start, closing.start(), answer)
    return None


def find_calls(text: str) -> Iterator[tuple[Range, list[InlineCall]]]:
    """Each stretch of the text that is a tool call's markup, with its calls."""
    if bare := _BARE_CALL.match(text):
        calls, end = _json_calls(text, bare.end())
        if calls and not text[end:].strip():
            yield (0, len(text)), calls
            return
    if not ("<" in text or "[" in text or "to=" in text):
        return
    position = 0
    while opening := _CALL_START.search(text, position):
        position = opening.end()
        while inner := _CALL_START.match(text, _skip(_BETWEEN_CALLS, text, position)):
            position = inner.end()
        # A call ends at the next opening tag at the latest, so a text full of tags takes linear time.
        following = _CALL_START.search(text, position)
        body = text[position : following.start() if following else len(text)]
        calls, end = _json_calls(body, 0)
        if not calls:
            calls, end = _named_call(body)
        if calls:
            moved = [InlineCall(name, (position + first, position + last)) for name, (first, last) in calls]
            position += _skip(_CLOSINGS, body, end)
            yield (opening.start(), position), moved


def _json_calls(text: str, position: int) -> tuple[list[InlineCall], int]:
    """Parse calls such as `{"name": "find", "arguments": {}}`, alone or in a list, and say where they end."""
    calls: list[InlineCall] = []
    end = position
    while text.startswith("{", position := _skip(_BETWEEN_CALLS, text, end)):
        stop = _json_end(text, position) or _closing(text, position)
        key = _ARGUMENTS.search(text, position, stop)
        first, last = (key.end(), _json_end(text, key.end()) or stop) if key else (stop, stop)
        name = _NAME.search(text, position, first) or _NAME.search(text, last, stop)
        if name is None:
            break
        calls.append(InlineCall(name[1], (first, last)))
        end = stop
    return calls, end + text.startswith("]", end)


def _named_call(text: str) -> tuple[list[InlineCall], int]:
    """Parse a call that is a name and then arguments, in JSON or in the model family's own syntax."""
    name = _NAMED_CALL.match(text)
    if name is None:
        return [], 0
    end = _json_end(text, name.end()) or _closing(text, name.end())
    return [InlineCall(name[1], (name.end(), end))], end


def _json_end(text: str, position: int) -> int | None:
    try:
        return _JSON.raw_decode(text, position)[1]
    except (ValueError, RecursionError):
        return None


def _closing(text: str, position: int) -> int:
    closing = _CALL_END.search(text, position)
    return closing.start() if closing else len(text)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """The position after what `pattern` matches there."""
    skipped = pattern.match(text, position)
    return skipped.end() if skipped else position
