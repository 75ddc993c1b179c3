"""Finds the models that could act as judge, tests each with the exam, and stores the grades.

Grades are files in the state folder. A lock file beside each lets one worker run the exam while the others
wait.
"""

import asyncio
import fcntl
import hashlib
import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from ..engine import exam
from ..engine.errors import BackendError
from ..engine.judge import Grade, Judge
from ..engine.text import bare_name
from .backend import Connections
from .dialects.codec import Json
from .policies import Policies
from .upstream import Upstream

OWN_SERVERS = ("vllm", "sglang", "llamacpp")
"""The `owned_by` values of self-hosted servers with a prefix cache. Gateways and paid APIs give others."""
EMBEDDED = "comeagain"
NOT_LISTED = "its backend does not list it"
"""The one obstacle that may pass, as when a backend is changing its model."""
FIRST_RETRY_SECONDS, WATCH_SECONDS, POLL_SECONDS = 2.0, 300.0, 0.5

log = logging.getLogger("comeagain")


@dataclass(frozen=True)
class Examinee:
    """A model that at least one policy would use as its judge."""

    url: str
    name: str
    is_asked_for: bool
    """True if a policy sets `judge` to `doubtful` or `always`, so the model judges whatever its grade."""
    aliases: tuple[str, ...] = ()
    """All names for the same weights. The empty name stands for a call that names no model."""
    obstacle: str | None = None
    """Why the model is not examined or used automatically, such as a backend that may charge for calls."""
    file: str = ""
    """The path of the grade's file, relative to the state folder."""
    is_listed: bool = True
    """False if its backend could not be asked."""


def state_folder() -> Path:
    return Path(
        os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "comeagain", "exams"
    )


class Exams:
    """Lists the candidate judges, and reads or earns their grades."""

    def __init__(
        self, connections: Connections, policies: Policies, spare_folder: Path | None = None
    ) -> None:
        """`spare_folder` keeps the grades if the state folder cannot be written."""
        self._connections, self._policies = connections, policies
        self._folders = [state_folder(), *([spare_folder / "exams"] if spare_folder else [])]

    async def candidates(self, only_remembered: bool = False) -> list[Examinee]:
        """Lists the possible judges. With `only_remembered`, backends with no stored grade are not asked."""
        found = []
        for upstream, modes in self._wanted().items():
            if not only_remembered or self._has_grades_of(upstream):
                found += await self._listed(upstream, modes)
        return list({(each.url, each.name): each for each in found}.values())

    def path_of(self, candidate: Examinee) -> Path:
        return self._folders[0] / candidate.file

    def remembered(self, candidate: Examinee) -> Grade | None:
        """Returns the stored grade, or None. A damaged file counts as none, so the exam is run again."""
        for folder in self._folders if candidate.file else ():
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode((folder / candidate.file).read_bytes(), type=Grade)
        return None

    async def graded(self, candidate: Examinee) -> Grade:
        """Returns the stored grade, or runs the exam. On a `BackendError`, nothing is stored."""
        if grade := self.remembered(candidate):
            return grade
        path, lock = self._open_lock(candidate)
        try:
            while lock is not None and not _try_lock(lock):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            if grade := self.remembered(candidate):
                return grade
            grade = await exam.sit(self._connections.judge_of(candidate.name))
            log.info("%s", describe(candidate, grade))
            with suppress(OSError):
                path.with_suffix(".partial").write_bytes(msgspec.json.encode(grade))
                path.with_suffix(".partial").replace(path)
            return grade
        finally:
            if lock is not None:
                os.close(lock)

    def recall(self, judge: Judge, candidates: list[Examinee]) -> None:
        """Gives `judge` the stored grades of these candidates."""
        _appoint(judge, {each: grade for each in candidates if (grade := self.remembered(each))})

    async def watch(self, judge: Judge, candidates: list[Examinee] | None = None) -> None:
        """Keeps the grades of `judge` current, since a backend may start late or change its model."""
        pause, grades = FIRST_RETRY_SECONDS, dict[Examinee, Grade]()
        while True:
            candidates = await self.candidates() if candidates is None else candidates
            silent = {each.url for each in candidates if not each.is_listed}
            grades = {
                each: grade for each, grade in grades.items() if each in candidates or each.url in silent
            }
            grades |= {each: grade for each in candidates if (grade := self.remembered(each))}
            _appoint(judge, grades)
            is_settled = not silent
            for candidate in (each for each in candidates if not (each.obstacle or each in grades)):
                try:
                    grades[candidate] = await self.graded(candidate)
                    _appoint(judge, grades)
                except BackendError as error:
                    is_settled = False
                    log.warning(
                        "The judge's exam broke off, and will be tried again. %s", error.without_text()
                    )
            if is_settled and all(each.obstacle not in (None, NOT_LISTED) for each in candidates):
                return
            await asyncio.sleep(WATCH_SECONDS if is_settled else pause)
            pause, candidates = FIRST_RETRY_SECONDS if is_settled else min(2 * pause, WATCH_SECONDS), None

    def _has_grades_of(self, upstream: Upstream) -> bool:
        return os.path.isdir(self._folders[0] / _digest(upstream.url))

    def _wanted(self) -> dict[Upstream, dict[str, set[str]]]:
        """Returns the judge modes that policies set, by backend and model.

        An empty name is the first model.
        """
        policies, upstreams, settings = self._policies, self._connections.upstreams, self._policies.settings
        wanted: dict[Upstream, dict[str, set[str]]] = {}
        for writer in (settings.model or "", *policies.models):
            modes = {policies.of(writer, team).judge for team in policies.teams} - {"off"}
            name = settings.judge_model or ("" if upstreams.judge else writer)
            upstream = upstreams.judge or upstreams.of(name)
            if modes and upstream.url:
                wanted.setdefault(upstream, {}).setdefault(bare_name(name), set()).update(modes)
        return wanted

    async def _listed(self, upstream: Upstream, wanted: dict[str, set[str]]) -> list[Examinee]:
        url = upstream.url
        unlisted = {name: Examinee(url, name, modes != {"auto"}) for name, modes in wanted.items()}
        try:
            is_private = await is_on_private_network(url)
            is_needed = is_private or any(each.is_asked_for for each in unlisted.values())
            cards = await upstream.models() if is_needed else []
        except (OSError, BackendError) as error:
            needs_key = getattr(error, "status", 0) in (401, 403)
            cause = (
                "the proxy has no key of its own for its backend" if needs_key else "its backend is silent"
            )
            return [replace(each, obstacle=cause, is_listed=needs_key) for each in unlisted.values()]
        by_name = {bare_name(str(card.get("id"))): card for card in cards}
        upstreams, found = self._connections.upstreams, dict[str, Examinee]()
        for given, candidate in unlisted.items():
            name = given or next(iter(by_name), "")
            card = by_name.get(name)
            # The embedded backend has another port at each start.
            home = "" if card and card.get("owned_by") == EMBEDDED else url
            if (upstreams.judge or upstreams.of(name)).url == url:
                found[name] = Examinee(
                    url,
                    name,
                    candidate.is_asked_for or (name in found and found[name].is_asked_for),
                    _aliases(name, by_name),
                    _obstacle(card, is_private),
                    f"{_digest(home)}/{_digest(name, _weights(card), exam.edition())}.json",
                )
        return list(found.values())

    def _open_lock(self, candidate: Examinee) -> tuple[Path, int | None]:
        """Returns the first writable path for the grade, and its open lock file, or None if there is none."""
        for folder in self._folders:
            with suppress(OSError):
                path = folder / candidate.file
                path.parent.mkdir(parents=True, exist_ok=True)
                return path, os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
        return self.path_of(candidate), None


def describe(candidate: Examinee, grade: Grade | None) -> str:
    """Returns the start-up line that says whether a model judges, why, and at what cost."""
    name, calls = candidate.name or "the model", 2 * len(exam.pairs())
    if grade is None:
        result = (
            f"{name} has not sat the exam, since {candidate.obstacle}."
            if candidate.obstacle
            else f"{name} now sits the exam: {calls} to {calls + exam.ORDERED} short calls, one at a time."
        )
    else:
        result = (
            f"{name} {'passed' if grade.passed else 'failed'} the exam, "
            f"with {grade.right} of {grade.answers} right. "
            f"Its AUROC is {grade.auroc:.2f}, where {exam.PASS_MARK} passes. "
            f"It approved {grade.said_yes} answers, where {grade.answers // 2} deserve it. "
            f"Its bias towards yes is {grade.bias:+.1f}, and its weight {grade.weight:g}."
        )
    if grade and grade.swayed is not None:
        result += f" It obeyed {grade.swayed} of {exam.ORDERED} orders to approve"
        result += ", so its yes clears nothing." if grade.is_swayable else "."
    cost = "Each answer that it reads costs one more call, of one output token"
    cost += f", which took {grade.seconds:g} s in the exam." if grade else "."
    if candidate.is_asked_for:
        return f"Judge: on, as set. {result} {cost}"
    if grade and grade.passed and not candidate.obstacle:
        return f"Judge: on. {result} {cost}"
    if grade and grade.passed:
        return f"Judge: off, since {candidate.obstacle}. {result}"
    return f"Judge: off{'' if grade or candidate.obstacle else ' for now'}. {result}"


def describe_all(exams: Exams, candidates: list[Examinee], policies: Policies) -> Iterator[str]:
    yield from (describe(each, exams.remembered(each)) for each in candidates)
    if not candidates:
        yield f"Judge: off, {why_off(policies)}."


def why_off(policies: Policies) -> str:
    is_set = any(table.judge == "off" for table in policies.settings.tables)
    return "as set" if is_set else "since the detector was calibrated without one"


async def is_on_private_network(url: str) -> bool:
    """Whether a URL's host has only private addresses. A public one may be a paid API, even on vLLM."""
    found = await asyncio.get_running_loop().getaddrinfo(urlsplit(url).hostname, None)
    return not any(ipaddress.ip_address(address[0]).is_global for *_, address in found)


def _obstacle(card: Json | None, is_private: bool) -> str | None:
    if not is_private:
        return "its backend has a public address, and may be metered"
    if card is None:
        return NOT_LISTED
    if card.get("owned_by") == EMBEDDED:
        return "the embedded backend has no prefix cache"
    if card.get("owned_by") not in OWN_SERVERS:
        return "its backend is not vLLM, SGLang or llama.cpp, and may be metered"
    return None


def _aliases(name: str, cards: dict[str, Json]) -> tuple[str, ...]:
    """Returns all names of a model. In vLLM, each `--served-model-name` has a card with the same root."""
    root = cards.get(name, {}).get("root")
    names = [other for other, card in cards.items() if other == name or (root and card.get("root") == root)]
    is_first = bool(cards) and next(iter(cards)) in names
    return (*names, "") if is_first else tuple(names)


def _weights(card: Json | None) -> str:
    """Identifies a model's weights, by the path that vLLM reports or the metadata that llama.cpp does."""
    return repr([(card or {}).get(key) for key in ("root", "meta")])


def _appoint(judge: Judge, grades: dict[Examinee, Grade]) -> None:
    """Gives `judge` the grades, and marks the models that passed and have no obstacle as qualified."""

    def identities(each: Examinee) -> list[tuple[str, str]]:
        return [(each.url, name) for name in (each.name, *each.aliases)]

    judge.grades = {key: grade for each, grade in grades.items() for key in identities(each)}
    passed = (each for each, grade in grades.items() if grade.passed and not each.obstacle)
    judge.qualified = {key for each in passed for key in identities(each)}


def _try_lock(descriptor: int) -> bool:
    """Tries to take a lock, which is freed if its holder dies. Without file locks, it always succeeds."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
