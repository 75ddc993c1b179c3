"""Routes that are passed to the backend as they are. Whatever is not named here is closed."""

import re
from urllib.parse import quote

from ..engine.verdict import Verdict
from . import codec
from .client import JSON_TYPE, Client
from .dialects.base import VERDICT_KEY
from .errors import ApiError
from .services import Services
from .upstream import Reply

_ALWAYS = re.compile(r"GET /v1/models(/.+)?|POST /v1/embeddings|DELETE /v1/responses/[\w.-]+")
_STORED_ANSWER = re.compile(r"GET /v1/responses/([\w.-]+)|POST /v1/responses/([\w.-]+)/cancel")
# The backend would resolve these, and could be led from an open path to a closed one.
_DETOUR = re.compile(r"(^|/)\.\.?(/|$)|//|[\\%?#\x00-\x1f]")


def is_forwarded(services: Services, method: str, path: str) -> bool:
    if _DETOUR.search(path):
        return False
    if _ALWAYS.fullmatch(f"{method} {path}") or _STORED_ANSWER.fullmatch(f"{method} {path}"):
        return True
    return any(
        path.startswith(allowed[:-1]) if allowed.endswith("*") else path == allowed
        for allowed in services.settings.forward
    )


async def forward(services: Services, client: Client, body: bytes) -> None:
    method, path, query = client.scope["method"], client.scope["path"], client.scope["query_string"]
    stored = _STORED_ANSWER.fullmatch(f"{method} {path}")
    verdict = await _cleared_verdict(services, client, stored[1] or stored[2]) if stored else None
    target = quote(path, safe="/:@") + (f"?{query.decode('latin-1')}" if query else "")
    content_type = (client.header(b"content-type") or b"").decode("latin-1")
    with await services.upstream.send(method, target, body or None, client.headers, content_type) as reply:
        services.metrics.count_refusal(reply.status)
        if reply.is_event_stream:
            await _pipe(reply, client)
        elif verdict and reply.status == 200:
            response = codec.decode_reply(await reply.read()) | {VERDICT_KEY: verdict}
            await client.respond(200, [JSON_TYPE], codec.encode(response))
        else:
            await client.respond(reply.status, reply.headers, await reply.read())


async def _cleared_verdict(services: Services, client: Client, response_id: str) -> Verdict | None:
    """The backend stores an answer as written, so under `block` it must be known to have passed."""
    entry = await services.store.get(client.owner, response_id) if services.store else None
    if entry and entry.verdict.released is not None:
        raise ApiError(403, "This response was blocked, so it cannot be retrieved.", code="blocked_response")
    if entry is None and services.policies.any_blocks:
        message = "Answers are checked before they are sent, and there is no verdict for this response."
        raise ApiError(403, message, code="unchecked_response")
    return entry.verdict if entry else None


async def _pipe(reply: Reply, client: Client) -> None:
    await client.start(reply.status, reply.headers)
    while data := await reply.next_bytes():
        await client.write(data)
    await client.write(b"", more=False)
