"""The management routes, served by FastAPI: health probes, metrics, the page, checks and review."""

import asyncio
import hmac
import os
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from ..engine.delivery import expose
from ..engine.errors import BackendError
from ..engine.story import reads_context
from ..engine.verdict import Verdict
from ..runtime import checking
from ..runtime.checking import CheckRequest, read_check
from ..runtime.children import is_down
from ..runtime.dialects import codec
from ..runtime.dialects.base import VERDICT_KEY
from ..runtime.errors import ApiError, Refused
from ..runtime.launch import BACKEND_CHILD, MODELS_CHILD
from ..runtime.settings import Settings
from ..runtime.upstream import Upstream
from .guarded import Guarded, verdict_headers
from .page import page_routes
from .review import review_routes
from .schemas import KeyPolicy, json_schema
from .services import Services

KEYED = "/v1/hallucination/"

_OPEN = frozenset({"/healthz", "/readyz", "/metrics", "/openapi.json"})
_PROBE_SECONDS = 2


def is_open(path: str, settings: Settings) -> bool:
    """Whether a path needs no client's key. Probes and Prometheus have none, and the page holds no data."""
    return path in _OPEN or (settings.page and (path == "/" or path.startswith("/page/")))


def management_api(services: Services) -> FastAPI:
    guard, metrics = services.guard, services.metrics
    errors = (ApiError, Refused, HTTPException, RequestValidationError)
    api = FastAPI(
        title="Come Again",
        version=version("comeagain"),
        summary="The management API. Chat, Responses and completions follow OpenAI's, with a verdict added.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((*errors, Exception), _error_response),
        responses={"4XX": {"description": 'An error, as `{"error": {"message", "type", "param", "code"}}`.'}},
    )
    # This only documents the key in OpenAPI. The key is checked before a request gets here.
    keyed = [Depends(HTTPBearer(auto_error=False))]

    async def backends_up() -> list[bool]:
        upstreams = guard.connections.upstreams
        return await asyncio.gather(*map(_answers, (upstreams.general, *upstreams.by_model.values())))

    async def models_up() -> bool:
        if guard.settings.model_service:
            return await guard.work.answers(_PROBE_SECONDS)
        return not is_down(guard.plan.folder, MODELS_CHILD)

    @api.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
    @api.get("/healthz", tags=["Operations"], operation_id="check_health")
    async def healthz() -> Response:
        """Liveness probe. Returns 503 if the embedded backend has died and cannot be restarted."""
        alive = not is_down(guard.plan.folder, BACKEND_CHILD)
        return JSONResponse({"status": "ok" if alive else "a child process is down"}, 200 if alive else 503)

    @api.api_route("/readyz", methods=["HEAD"], include_in_schema=False)
    @api.get("/readyz", tags=["Operations"], operation_id="check_readiness")
    async def readyz() -> Response:
        """Readiness probe. Returns 503 unless a backend answers. Local models being down does not fail it."""
        backends, models = await asyncio.gather(backends_up(), models_up())
        ready = any(backends)
        checks = {"backend": ready, "models": models}
        return JSONResponse({"status": "ready" if ready else "not ready", **checks}, 200 if ready else 503)

    @api.get("/metrics", tags=["Operations"], operation_id="get_metrics", response_class=Response)
    async def exposition(request: Request) -> Response:
        """Get the metrics in Prometheus's text format.

        If the operator set `metrics_key`, send it as a bearer token.
        """
        key, sent = guard.settings.metrics_key, request.headers.get("authorization", "")
        if key and not hmac.compare_digest(sent.encode(), f"Bearer {key.get_secret_value()}".encode()):
            raise ApiError(401, "Send the metrics_key: Authorization: Bearer KEY.", code="invalid_api_key")
        # Probe the backends at each scrape: once /readyz fails, no traffic arrives to cause errors.
        backends, models = await asyncio.gather(backends_up(), models_up())
        metrics.backend_up.set(all(backends))
        metrics.models_up.set(models)
        text = await asyncio.to_thread(metrics.exposition, anonymous=guard.policies.has_keys and not key)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    record_id = {"type": "string", "description": "The record's id, if `store` was true."}
    verdict_schema = {"type": "object", "properties": {VERDICT_KEY: json_schema(Verdict), "id": record_id}}

    @api.post(
        f"{KEYED}check",
        tags=["Checking"],
        operation_id="check_text",
        dependencies=keyed,
        responses={200: _as_json(verdict_schema)},
        openapi_extra={"requestBody": {"required": True, **_as_json(json_schema(CheckRequest))}},
    )
    async def check(request: Request) -> Response:
        """Check any text or message for hallucinations.

        With `store`, the verdict is also stored and counted, like that of a guarded request.
        """
        caller = request.scope["caller"]
        caller.require_client()
        # Read here, since FastAPI would refuse JSON that `curl -d` sends as a form.
        asked = read_check(codec.decode_request(await request.body()))
        if asked.store and services.store is None:
            message = "The store is off, so no verdict can be kept. The operator turns it on with --store."
            raise ApiError(400, message, code="store_off", param="store")
        verdict, exchange = await checking.check(guard.exchanges, guard.plan, caller, asked)
        pipeline = exchange.pipeline
        request.scope["facts"].update(outcome=verdict.outcome, score=verdict.score, reason=verdict.reason)
        if (shown := expose(verdict, pipeline.policy.expose)) is None:
            raise ApiError(403, "The operator shows this key no verdicts.", code="verdict_hidden")
        reply: dict[str, Any] = {VERDICT_KEY: shown}
        if asked.store:
            stored = Guarded(services, request.scope["comeagain.client"], exchange)
            await stored.identify(f"check-{os.urandom(16).hex()}", is_checked=True)
            stored.report()
            reply["id"] = stored.response_id
        else:
            metrics.count_unchecked(metrics.model_label(pipeline.model), caller.team, verdict)
        response = Response(codec.encode(reply), media_type="application/json")
        response.raw_headers += verdict_headers(shown)
        return response

    @api.get(f"{KEYED}policy", tags=["Checking"], operation_id="describe_policy", dependencies=keyed)
    async def policy(request: Request, model: str = "") -> KeyPolicy:
        """Describe how requests with this key and model are handled. It calls no store or backend."""
        caller = request.scope["caller"]
        own = caller.policies.of(model, caller.team)
        return KeyPolicy(
            reads_context=reads_context(own) and "context" not in own.locked,
            passes_key=not (caller.policies.has_keys or guard.connections.upstreams.of(model).has_key),
        )

    api.include_router(review_routes(services.store, metrics.count_feedback), dependencies=keyed)
    api.router.routes.extend(page_routes())
    return api


def _as_json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, Refused):
        return Response(error.body, error.status, media_type="application/json")
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        name = str(problem["loc"][min(1, len(problem["loc"]) - 1)])
        error = ApiError(
            400, f"Bad value for {name}: {problem['msg']}.", code="invalid_parameter", param=name
        )
    elif isinstance(error, HTTPException) and error.status_code == 405:
        error = ApiError(405, "This route takes another method.", code="method_not_allowed")
    elif isinstance(error, HTTPException):
        error = ApiError(404, "There is no such route.", code="unknown_route")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The proxy failed on this request.", code="internal_error")
    request.scope.get("facts", {})["error"] = error.code
    return Response(codec.encode(error.body()), error.status, media_type="application/json")


async def _answers(upstream: Upstream) -> bool:
    try:
        await asyncio.wait_for(upstream.models(), _PROBE_SECONDS)
    except Refused as refusal:
        # Where clients bring the backend's key, we have none to probe with.
        return refusal.status in (401, 403) and not upstream.has_key
    except (BackendError, TimeoutError):
        return False
    return True
