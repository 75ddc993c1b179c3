"""What is asked of a local evaluator."""

from msgspec import Struct

from .prompt import Prompt


class Forcing(Struct, frozen=True):
    """Find the probability of each token of `text`, as the answer to `prompt`."""

    prompt: Prompt
    text: str
    alternatives: int = 1
