"""Writes generated tokens in the shape of the Responses API, as one message of plain text."""

from collections.abc import AsyncIterator
from itertools import count

from .replies import Json, Reply, frame
from .sequence import Step


class ResponsesReply(Reply):
    id_prefix = "resp_"

    async def whole(self) -> Json:
        return self._finished([step async for step in self.job.steps()])

    async def frames(self) -> AsyncIterator[bytes]:
        numbers = count()
        async for name, fields in self._events():
            kind = f"response.{name}"
            yield f"event: {kind}\n".encode() + frame(
                {"type": kind, "sequence_number": next(numbers)} | fields
            )

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        item = self._message("in_progress", [])
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield "created", {"response": self._response("in_progress")}
        yield "in_progress", {"response": self._response("in_progress")}
        yield "output_item.added", {"output_index": 0, "item": item}
        yield "content_part.added", place | {"part": self._part([])}
        steps = []
        async for step in self.job.steps():
            steps.append(step)
            yield "output_text.delta", place | {"delta": step.text, "logprobs": self.entries([step])}
        response = self._finished(steps)
        [item] = response["output"]
        [part] = item["content"]
        yield "output_text.done", place | {"text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": 0, "item": item}
        # vLLM ends with this event even when the status is "incomplete".
        yield "completed", {"response": response}

    def _part(self, steps: list[Step]) -> Json:
        text = "".join(step.text for step in steps)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.entries(steps)}

    def _message(self, status: str, content: list[Json]) -> Json:
        message_id = self.head["id"].replace(self.id_prefix, "msg_")
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _response(self, status: str) -> Json:
        return {
            "id": self.head["id"],
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": status,
            "output": [],
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
        }

    def _finished(self, steps: list[Step]) -> Json:
        is_cut = steps[-1].finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return self._response(status) | {
            "output": [self._message(status, [self._part(steps)])],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.job.prompt_tokens,
                "output_tokens": len(steps),
                "total_tokens": self.job.prompt_tokens + len(steps),
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
