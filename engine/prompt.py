"""What was asked, whichever API it came through."""

from typing import Self

from msgspec import Struct


class Message(Struct, frozen=True):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    """The text parts alone, joined by blank lines."""


class Prompt(Struct, frozen=True):
    messages: tuple[Message, ...]
    context: tuple[str, ...] = ()
    """Passages given for checking only. The model does not see them."""
    structured: bool = False
    """The answer must be JSON or follow a grammar, so forced tokens look certain."""

    @classmethod
    def of(cls, question: str, system: str | None = None, context: tuple[str, ...] = ()) -> Self:
        preamble = (Message("system", system),) if system else ()
        return cls((*preamble, Message("user", question)), context)

    @property
    def question(self) -> str:
        """The user's latest message."""
        for message in reversed(self.messages):
            if message.role == "user":
                return message.text
        return ""

    def asking(self, question: str) -> Self:
        """The same conversation with another final message."""
        return type(self)((*self.messages[:-1], Message("user", question)), self.context, self.structured)
