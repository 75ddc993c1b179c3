"""The embedded backend's HTTP routes. A request's `model` is ignored, since only one model is loaded."""

import asyncio
from collections.abc import AsyncIterator

import huggingface_hub.utils
import msgspec
import transformers
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..loading import load_for_inference, load_tokenizer
from .generator import Service
from .replies import ChatReply, CompletionReply, Json, Responder, ResponsesReply, frame
from .requests import ChatRequest, CompletionRequest, Refusal, ResponsesRequest, TokenizeRequest, parse


def json_response(payload: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(payload), status, media_type="application/json")


def describe_error(error: Exception) -> tuple[Json, int]:
    """Return the OpenAI-style error body and the HTTP status for an exception."""
    if isinstance(error, Refusal):
        status, kind, message = 400, "BadRequestError", str(error)
    elif isinstance(error, HTTPException):
        status, kind, message = error.status_code, "NotFoundError", "The embedded backend has no such route."
    else:
        status, kind, message = 500, "InternalServerError", f"The embedded backend failed: {error}"
    param = getattr(error, "param", None)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}, status


async def error_response(_: Request, error: Exception) -> Response:
    return json_response(*describe_error(error))


class Generated(Response):
    """An ASGI response that sends a reply, and cancels generation as soon as the client disconnects."""

    def __init__(self, reply: Responder) -> None:
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._send(scope, receive, send)), asyncio.ensure_future(receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._reply.job.cancel()
            for task in tasks:
                task.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.request.stream:
            await StreamingResponse(self._frames(), media_type="text/event-stream").stream_response(send)
        else:
            await json_response(await self._reply.whole())(scope, receive, send)

    async def _frames(self) -> AsyncIterator[bytes]:
        try:
            async for data in self._reply.frames():
                yield data
        except Exception as error:
            yield frame(describe_error(error)[0])


async def chat(request: Request) -> Response:
    service, asked = request.app.state.service, parse(await request.body(), ChatRequest)
    return Generated(ChatReply(service, asked, [service.chat_prompt(asked)]))


async def completions(request: Request) -> Response:
    service, asked = request.app.state.service, parse(await request.body(), CompletionRequest)
    return Generated(CompletionReply(service, asked, service.completion_prompts(asked)))


async def responses(request: Request) -> Response:
    service, asked = request.app.state.service, parse(await request.body(), ResponsesRequest)
    return Generated(ResponsesReply(service, asked, [service.chat_prompt(asked)]))


async def tokenize(request: Request) -> Response:
    service, asked = request.app.state.service, parse(await request.body(), TokenizeRequest)
    is_chat = asked.prompt is None
    tokens = service.chat_prompt(asked) if is_chat else service.encode(asked.prompt, asked.add_special_tokens)
    names = service.tokenizer.convert_ids_to_tokens(tokens) if asked.return_token_strs else None
    window = service.generator.context_window
    return json_response(
        {"count": len(tokens), "max_model_len": window, "tokens": tokens, "token_strs": names}
    )


async def models(request: Request) -> Response:
    service = request.app.state.service
    card = {
        "id": service.name,
        "object": "model",
        "created": 0,
        "owned_by": "comeagain",
        "root": service.name,
    }
    return json_response(
        {"object": "list", "data": [card | {"max_model_len": service.generator.context_window}]}
    )


async def health(_: Request) -> Response:
    return Response()


def app_for(service: Service) -> Starlette:
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/responses", responses, methods=["POST"]),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), error_response)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.service = service
    service.generator.start()
    return app


def create_app(name: str, device: str) -> Starlette:
    # Downloads show their progress. Reading weights from disk is too quick to need a bar.
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()
    model = load_for_inference(transformers.AutoModelForCausalLM, name, device=device)
    return app_for(Service(name, model, load_tokenizer(name)))
