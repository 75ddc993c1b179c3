"""Forwards unguarded routes to the backend. A route that is not listed here or in `--forward` is closed."""

import asyncio
import re
from urllib.parse import quote

from ..engine.delivery import expose
from ..engine.errors import BackendError
from ..runtime.dialects import codec
from ..runtime.dialects.base import VERDICT_KEY
from ..runtime.errors import JSON_TYPE, Refused
from ..runtime.settings import Settings
from ..runtime.upstream import ClientHeaders, Reply, Upstreams
from .client import Client
from .services import Services

_LIST_SECONDS = 10
_ALWAYS = re.compile(r"GET /v1/models(/.+)?|POST /v1/embeddings")
_STORED_ANSWER = re.compile(r"(?:GET|DELETE) /v1/responses/([\w.-]+)|POST /v1/responses/([\w.-]+)/cancel")
# Path tricks such as `..`, which the backend could resolve from an open path to a closed one.
_DETOUR = re.compile(r"(^|/)\.\.?(/|$)|//|[\\%?#\x00-\x1f]")


def is_forwarded(settings: Settings, method: str, path: str) -> bool:
    if _DETOUR.search(path):
        return False
    if _ALWAYS.fullmatch(f"{method} {path}") or _STORED_ANSWER.fullmatch(f"{method} {path}"):
        return True
    return any(
        path.startswith(each[:-1]) if each.endswith("*") else path == each for each in settings.forward
    )


async def forward(services: Services, client: Client, body: bytes) -> None:
    """Relays a request to its backend. A stored response is checked for its owner, and gets its verdict."""
    method, path, query, caller = (
        client.scope["method"],
        client.path,
        client.scope["query_string"],
        client.caller,
    )
    upstreams, model, record = services.guard.connections.upstreams, "", None
    escalated_to = None
    if method == "GET" and path.startswith("/v1/models"):
        model = path.removeprefix("/v1/models/")
        if path == "/v1/models" and upstreams.by_model:
            return await _join_models(upstreams, client)
    else:
        caller.require_client()
    if stored := _STORED_ANSWER.fullmatch(f"{method} {path}"):
        look_up = services.ledger.own if method == "DELETE" else services.ledger.readable
        if entry := await look_up(caller, stored[1] or stored[2], with_record=method != "DELETE"):
            model, record, escalated_to = entry.model, entry.record, entry.escalated_to
        if method == "DELETE":
            services.history.memory.drop(caller.owner, stored[1])
    elif upstreams.by_model and body.lstrip()[:1] == b"{":
        model = codec.model_named_in(codec.decode_request(body))
    target = quote(path, safe="/:@") + (f"?{query.decode('latin-1')}" if query else "")
    content_type = client.header(b"content-type").decode("latin-1")
    headers = ClientHeaders(caller.headers, upstreams.of(model).url)
    upstream = upstreams.of(escalated_to or model)
    with await upstream.send(method, target, body or None, headers, content_type) as reply:
        services.metrics.count_refusal(reply.status)
        in_shadow = record and caller.policies.of(model, caller.team, record.model).shadow
        shown = (
            expose(record.verdict, caller.exposure(record))
            if record and not (in_shadow or record.unfinished)
            else None
        )
        if reply.is_event_stream:
            await _pipe(reply, client)
        elif shown and reply.status == 200:
            response = codec.decode_reply(await reply.read()) | {VERDICT_KEY: shown}
            await client.respond(200, [JSON_TYPE], codec.encode(response))
        else:
            await client.respond(reply.status, reply.headers, await reply.read())
    return None


async def _join_models(upstreams: Upstreams, client: Client) -> None:
    """Sends the merged model list of all backends.

    Each model is listed only by the backend that serves its requests. A backend that is down adds none.
    """
    backends = [upstreams.general, *upstreams.by_model.values()]
    headers = ClientHeaders(client.caller.headers, upstreams.general.url)
    asking = (asyncio.wait_for(backend.models(headers), _LIST_SECONDS) for backend in backends)
    lists = await asyncio.gather(*asking, return_exceptions=True)
    first = lists[0]
    # If the general backend rejects the client's key, the client gets that error.
    refused = isinstance(first, Refused) and first.status in (401, 403)
    if isinstance(first, BackendError) and (
        refused or all(isinstance(each, BaseException) for each in lists)
    ):
        raise first
    models = [
        model
        for backend, listed in zip(backends, lists, strict=True)
        if not isinstance(listed, BaseException)
        for model in listed
        if upstreams.of(str(model.get("id"))) is backend
    ]
    # A backend that takes each client's own key will not list its models to us.
    models += [
        {"id": name, "object": "model", "created": 0, "owned_by": "unknown"}
        for (name, backend), listed in zip(upstreams.by_model.items(), lists[1:], strict=True)
        if isinstance(listed, Refused) and listed.status in (401, 403) and not backend.has_key
    ]
    await client.respond(200, [JSON_TYPE], codec.encode({"object": "list", "data": models}))


async def _pipe(reply: Reply, client: Client) -> None:
    await client.start(reply.status, reply.headers)
    while data := await reply.next_bytes():
        await client.write(data)
    await client.write(b"", more=False)
