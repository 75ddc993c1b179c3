"""What the verdict says about reprompting."""

from typing import Self

from msgspec import Struct, structs


class RepromptReport(Struct, kw_only=True):
    applied: bool = False
    prompt: str | None = None
    """The final message as it was sent, if it changed."""
    pauses: int = 0
    reason: str | None = None
    """Why the prompt was left as it was."""
    cached: bool = False
    extra_calls: int = 0
    extra_tokens: int = 0

    def without_text(self) -> Self:
        """A copy that is safe to store: it holds none of the user's words."""
        return structs.replace(self, prompt=None)
