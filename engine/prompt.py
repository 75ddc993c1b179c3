"""What was asked, whichever API it came through."""

from collections.abc import Iterable
from typing import Literal, Self, get_args

from msgspec import Struct, structs

Origin = Literal["context", "system", "tool", "user", "index", "web"]
TRUSTED: tuple[Origin, ...] = get_args(Origin)
"""The origins that count as evidence by default: all of them."""


class Passage(Struct, frozen=True, omit_defaults=True):
    """A piece of evidence, with where it came from."""

    text: str
    source: str
    """Such as `context 1`, `message 2 (tool)`, `manual.pdf, page 3` or a URL. Untrusted, like the text."""
    origin: Origin | None = None
    """Unknown only in old records, where the passage is treated as the operator's."""
    id: str = ""
    """The id that the request gives it apart from its source, by which an answer may cite it."""


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str
    """As the model wrote them: usually JSON, but not always valid."""
    id: str = ""


class Message(Struct, frozen=True, omit_defaults=True):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    """The text parts alone, joined by blank lines."""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """In a tool's result, the call that it answers."""
    attachments: int = 0
    """How many images, sounds and files it has. The model saw them, but the checker cannot."""


class Prompt(Struct, frozen=True, omit_defaults=True):
    """A request's conversation, with the passages and the options that matter to the checks."""

    messages: tuple[Message, ...]
    context: tuple[Passage, ...] = ()
    """Given for checking only. The model does not see it."""
    structured: bool = False
    """The answer must be JSON or follow a grammar, so forced tokens look certain."""
    spliced: bool = False
    """The answer continues the client's own text, or fills a gap in it."""
    temperature: float | None = None
    """None: the backend's default, which is 1 on most."""
    documents: tuple[Passage, ...] = ()
    """Passages beside the messages, which the backend's chat template shows to the model."""
    continues: bool = False
    """The backend holds earlier turns that are not among the messages."""

    @classmethod
    def of(cls, question: str, system: str | None = None, context: Iterable[str] = ()) -> Self:
        preamble = (Message("system", system),) if system else ()
        return cls((*preamble, Message("user", question)), as_context(context))

    @property
    def question(self) -> str:
        """The user's latest message."""
        for message in reversed(self.messages):
            if message.role == "user":
                return message.text
        return ""

    @property
    def ends_with_tool_result(self) -> bool:
        return bool(self.messages) and self.messages[-1].role == "tool" and not self.spliced

    def asking(self, question: str, after: str | None = None) -> Self:
        """The conversation with `question` in place of its final message, or following the answer `after`."""
        earlier = self.messages[:-1] if after is None else (*self.messages, Message("assistant", after))
        return structs.replace(self, messages=(*earlier, Message("user", question)))


def as_context(given: Iterable[str | tuple[str, str | None]]) -> tuple[Passage, ...]:
    """Make context passages from texts, or from pairs of text and source. Blank texts are left out."""
    pairs = ((each, None) if isinstance(each, str) else each for each in given)
    return tuple(
        Passage(text, source or f"context {number}", "context")
        for number, (text, source) in enumerate(pairs, 1)
        if text.strip()
    )
