"""The guarded routes: run the pipeline, answer the client, and tell the metrics, store and traces."""

import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..engine.answer import Answer
from ..engine.delivery import Flag
from ..engine.findings import Detection, Findings
from ..engine.prompt import Prompt, ToolCall
from ..engine.record import Record
from ..engine.stages import Attempt
from ..engine.verdict import Verdict
from ..runtime.dialects import Dialect, Responses, codec
from ..runtime.dialects.base import VERDICT_KEY, text_or_empty
from ..runtime.dialects.codec import Json
from ..runtime.errors import JSON_TYPE, ApiError, Headers
from ..runtime.exchange import Exchange
from ..runtime.memory import footprint
from .client import Client
from .ledger import Entry
from .relay import Relay
from .services import Services
from .store import Store

_FLAGGED = {True: b"true", False: b"false", None: b"unknown"}
_BYTES_A_TOKEN = 400
_BYTES_A_REQUEST = 8000
_NEGLIGIBLE = 2048


async def guard(
    kind: type[Dialect],
    services: Services,
    client: Client,
    data: bytes,
    answer: Callable[["Guarded"], Awaitable[None]] | None = None,
) -> None:
    """Serves one guarded request: runs its pipeline, answers the client and reports the verdict.

    A route can pass `answer` to run the exchange and write the response in its own way.
    """
    client.caller.require_client()
    body = codec.decode_request(data)
    if len(data) > _NEGLIGIBLE:
        client.share.hold(max(0, footprint(body) - len(data)))
    earlier = await _earlier_turns(services, client, body) if kind is Responses else None
    held = client.share.held
    exchange = services.guard.exchanges.open(kind, body, client.caller, earlier)
    request, pipeline = Guarded(services, client, exchange), exchange.pipeline
    if isinstance(exchange.dialect, Responses):
        exchange.dialect.suit(client.header(b"user-agent"))
        await request.check_ids()
    try:
        if answer:
            await answer(request)
        elif exchange.dialect.streamed:
            await Relay(
                exchange, client, services.pacer, services.settings.keep_alive, request.identify
            ).run()
        else:
            await request.answer_whole()
    finally:
        client.facts["model"] = pipeline.model[:200]
        if client.trace:
            client.trace.hold()
        if exchange.dialect.streamed and client.status:
            request.is_interrupted = pipeline.defer_rest()
        if kind is Responses:
            request.keep_history()
        if pipeline.deferred:
            tokens = sum(
                len(segment.draft.tokens) + segment.draft.length // 100 for segment in pipeline.deferred
            )
            services.shadow.add(
                pipeline, _BYTES_A_REQUEST + 2 * held + _BYTES_A_TOKEN * tokens, request.report
            )
        else:
            request.report()


async def _earlier_turns(services: Services, client: Client, body: Json) -> Prompt | None:
    response_id = text_or_empty(body.get("previous_response_id"))
    earlier = await services.history.recall(client.caller, response_id) if response_id else None
    if earlier:
        client.share.hold(sum(sys.getsizeof(message.text) for message in earlier.messages))
    return earlier


@dataclass(slots=True)
class Guarded:
    """One guarded request in progress, with what is needed to record and report its verdict."""

    services: Services
    client: Client
    exchange: Exchange
    response_id: str | None = None
    entry: Entry | None = None
    identified_at: float = 0.0
    """When the response got its id. Together with the id and the owner, this identifies the record."""
    is_interrupted: bool = False
    is_stored: bool = False
    """Whether the store has the finished record."""

    async def check_ids(self) -> None:
        """Refuses a Responses request whose ids could reach another key's response, or a blocked one."""
        caller, body = self.client.caller, self.exchange.dialect.body
        if caller.policies.has_keys and body.get("request_id"):
            message = "A response's id may not be chosen, since it could be that of another key's."
            raise ApiError(400, message, code="unguardable_option", param="request_id")
        earlier = body.get("previous_response_id")
        # A model asked to repeat a blocked answer would do so with confidence.
        guarded = (
            caller.policies.has_keys or caller.policies.any_blocks or self.exchange.pipeline.policy.withholds
        )
        if earlier and guarded:
            await self.services.ledger.readable(caller, str(earlier))

    def keep_history(self) -> None:
        """Saves the conversation of an unblocked response, for a later `previous_response_id`."""
        pipeline = self.exchange.pipeline
        if self.exchange.dialect.body.get("store") is False or pipeline.policy.evidence == "off":
            return
        drafts = [attempt.draft for attempt, delivery in pipeline.concluded if delivery.kind != "block"]
        drafts += [segment.draft for segment in pipeline.deferred if segment.last]
        if self.response_id and drafts and drafts[0] and not drafts[0].unwritten:
            owner = self.client.caller.owner
            self.services.history.keep(owner, self.response_id, pipeline.turn.prompt, drafts[0])

    async def answer_whole(self) -> None:
        response = await self.exchange.whole()
        if new_id := await self.identify(response.get("id"), is_checked=not self.exchange.pipeline.deferred):
            response["id"] = new_id
        headers = [header for header in self.exchange.backend.reply_headers if header[0] != b"content-type"]
        headers += [JSON_TYPE, *verdict_headers(response.get(VERDICT_KEY))]
        await self.client.respond(200, headers, codec.encode(response))

    async def identify(self, given: object, is_checked: bool = False) -> str | None:
        """Registers the backend's response id. Returns a new id for the client if that one is taken.

        The store gets a pending record, or the finished one if every answer `is_checked`.
        """
        if not (given and isinstance(given, str)):
            return None
        client, ledger, dialect = self.client, self.services.ledger, self.exchange.dialect
        pipeline, self.response_id = self.exchange.pipeline, given
        self.entry = Entry(self.exchange.backend.name, None if pipeline.policy.withholds else False)
        self.entry.escalated_to = pipeline.report.model if pipeline.report else None
        # A Responses id is never changed, since the backend stores the response under it.
        if not isinstance(dialect, Responses):
            if not dialect.streamed:
                drafts = self.exchange.backend.drafts
                texts = ((draft.text, *draft.calls.values()) for draft in drafts)
                self.entry.fingerprint = hash((pipeline.turn.prompt.question, *texts))
            chosen = bool(client.header(b"x-request-id") or dialect.body.get("request_id"))
            self.response_id = await ledger.unique(client.caller.owner, given, self.entry, chosen)
        ledger.note(client.caller.owner, self.response_id, self.entry)
        self.identified_at = time.time()
        if store := self.services.store:
            record = self._finished_record(store) if is_checked else self._without_verdict("pending")
            store.add(record, was_pending=False)
            self.is_stored = is_checked
        return None if self.response_id == given else self.response_id

    def report(self) -> None:
        """Reports the riskiest choice's verdict to the log, store and trace, and all verdicts to metrics."""
        services, client, pipeline = self.services, self.client, self.exchange.pipeline
        services.metrics.count_exchange(pipeline, client.caller.team, self.exchange.backend.refusals)
        if attempt := self._riskiest():
            self._note(attempt.verdict)
        if services.store and self.identified_at and not self.is_stored:
            services.store.add(self._finished_record(services.store))
        if client.trace:
            client.trace.add_exchange(self.exchange, self.response_id)
            if attempt:
                client.trace.add_verdict(attempt, pipeline.turn.prompt.question, self.response_id)
            client.trace.release()

    def _riskiest(self) -> Attempt | None:
        attempts = (attempt for attempt, _ in self.exchange.pipeline.concluded)
        return max(attempts, key=lambda each: each.verdict.risk, default=None)

    def _finished_record(self, store: Store) -> Record:
        attempt = self._riskiest()
        return self._record(attempt, store.keeps_text) if attempt else self._without_verdict("interrupted")

    def _note(self, verdict: Verdict) -> None:
        self.client.facts.update(
            response_id=self.response_id, outcome=verdict.outcome, score=verdict.score, reason=verdict.reason
        )
        # The backend may hold more of an interrupted answer than was checked.
        if self.entry and not self.is_interrupted:
            self.entry.blocked = verdict.released is not None

    def _without_verdict(self, state: Literal["pending", "interrupted"]) -> Record:
        """Builds a placeholder record for an answer that has no verdict."""
        findings = Findings(Detection(reason="unfinished"))
        attempt = Attempt(Answer(""), findings, self.exchange.pipeline.policy)
        record = self._record(attempt, with_text=False)
        record.unfinished = state
        return record

    def _record(self, attempt: Attempt, with_text: bool) -> Record:
        caller, pipeline, findings = self.client.caller, self.exchange.pipeline, attempt.findings
        requested = self.exchange.backend.name
        record = Record(
            self.response_id or "",
            caller.owner,
            pipeline.model,
            self.identified_at,
            attempt.verdict,
            team=caller.team,
            findings=findings.bare(),
            setup=pipeline.policy.setup,
            request_id=self.client.request_id,
            requested="" if requested == pipeline.model else requested,
            unfinished="interrupted" if self.is_interrupted else None,
        )
        if with_text:
            body, prompt, draft = (
                self.exchange.dialect.body,
                attempt.prompt or pipeline.turn.prompt,
                attempt.draft,
            )
            record.conversation, record.prompt = prompt, prompt.question
            # Span offsets refer to the whole text, including any inline reasoning.
            record.answer = draft.text if draft else attempt.answer.text
            # Calls that the server left in the text come last, and have no id.
            ids = (call.id for call in draft.calls.values()) if draft else iter(())
            record.calls = [ToolCall(call.name, call.text, next(ids, "")) for call in attempt.answer.calls]
            record.passages = findings.verification.passages if findings.verification else []
            record.user = text_or_empty(body.get("user") or body.get("safety_identifier")) or None
            record.metadata = _as_texts(body.get("metadata"))
        return record


def verdict_headers(shown: object) -> Headers:
    if not isinstance(shown, (Verdict, Flag)):
        return []
    headers = [(b"x-hallucination-flagged", _FLAGGED[shown.flagged])]
    return headers if shown.score is None else [*headers, (b"x-hallucination-score", b"%r" % shown.score)]


def _as_texts(metadata: Any) -> dict[str, str]:
    items = metadata.items() if isinstance(metadata, dict) else ()
    return {name: value if isinstance(value, str) else codec.encode(value).decode() for name, value in items}
