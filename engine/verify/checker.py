"""The client of the checker, which runs in the model process."""

import asyncio
import time
from dataclasses import dataclass, field

from ..stages import Job, Work
from .reading import Risks, Shown, Stretch
from .windows import Window

LOADING_SECONDS = 600
_LOADING_PAUSE = 30
"""The seconds that a loading model process gets for each reply, since importing torch blocks it."""


class Load(Job[bool], frozen=True):
    """A job that starts loading the English or the multilingual checker, and says whether it is ready."""

    model: str
    is_english: bool


class Read(Job[Risks | None], frozen=True):
    """A job that checks one stretch of an answer. Its result is None while the checker is still loading."""

    model: str
    is_english: bool
    windows: list[Window]
    question: str
    stretch: Stretch
    owner: str = ""
    expires: float = 0.0

    @property
    def deadline(self) -> float | None:
        return self.expires or None

    @property
    def is_ahead(self) -> bool:
        """Whether this job only encodes the evidence windows, before there is an answer."""
        return not self.stretch.text


@dataclass
class Checker:
    """Sends stretches of answers to the checker called `name`, and waits for it to load."""

    work: Work
    name: str
    _loaded: set[bool] = field(default_factory=set)

    async def read(self, shown: Shown, owner: str, timer: asyncio.Timeout) -> Risks:
        """The checker's risks for one stretch.

        `timer` is the check's deadline, which pauses while the model loads.
        """
        if shown.is_english not in self._loaded:
            await self._load(shown.is_english, timer)
        while True:
            expires = time.time() + (timer.when() or 0) - asyncio.get_running_loop().time()
            if (risks := await self.work(Read(self.name, *shown, owner, expires))) is not None:
                return risks
            await asyncio.sleep(0.1)
            await self._load(shown.is_english, timer)

    async def _load(self, is_english: bool, timer: asyncio.Timeout) -> None:
        """Wait until the checker is loaded.

        The deadline is extended only while the service says that it is loading, since a silent service has
        hung.
        """
        now = asyncio.get_running_loop().time
        left, last = (timer.when() or 0) - now(), now() + LOADING_SECONDS
        while not await self.work(Load(self.name, is_english)):
            timer.reschedule(min(last, now() + left + _LOADING_PAUSE))
            await asyncio.sleep(0.1)
        timer.reschedule(now() + left)
        self._loaded.add(is_english)
