"""OpenAI's Responses API, without stored state."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from sapwood.chat.openai_message import FunctionCall
from sapwood.proxy.apis.exchange import ApiExchange, Json, new_id
from sapwood.proxy.apis.responses_request import ResponsesRequest
from sapwood.proxy.replies import ChatReply, ReplySoFar
from sapwood.proxy.requests import ApiError, parse_body


class ResponsesExchange(ApiExchange):
    """The output is a list of items: any reasoning, then the message, then the calls."""

    path = "responses"

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        request = parse_body(ResponsesRequest, body)
        self.chat = request.as_chat()
        echoed = {"model", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
        self._header = request.model_dump(
            include=echoed, exclude={"tool_choice": {"description", "parameters"}}
        )
        self._header |= {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._message_id = new_id("msg_")
        self._has_begun = False
        self._done_items: list[Json] = []  # of a stream
        self._sequence_numbers = itertools.count()

    def response(self, reply: ChatReply) -> Json:
        items = [_reasoning_item(reply.reasoning)] if reply.reasoning else []
        if not reply.has_only_calls:
            items.append(self._message_item([_text_part(reply.content)], _status(reply)))
        return self._finished(reply, [*items, *map(_call_item, reply.calls)])

    def first_events(self, reply: ReplySoFar) -> Iterator[Json]:
        response = self._header | {"status": "in_progress", "output": []}
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def content_events(self, reply: ReplySoFar) -> Iterator[Json]:
        if unsent := self._take_unsent(reply):
            yield from self._begin(reply, has_message=True)
            yield self._part_event("output_text.delta", self._message_id, delta=unsent, logprobs=[])

    def last_events(self, reply: ChatReply) -> Iterator[Json]:
        yield from self._begin(reply, has_message=not reply.has_only_calls)
        if not reply.has_only_calls:
            yield from self.content_events(reply)
            part = _text_part(reply.content)
            yield self._part_event("output_text.done", self._message_id, text=reply.content, logprobs=[])
            yield self._part_event("content_part.done", self._message_id, part=part)
            yield self._item_done(self._message_item([part], _status(reply)))
        for call in reply.calls:
            yield from self._call_events(call)
        yield self._event(_status(reply), response=self._finished(reply, self._done_items))

    def error_event(self, error: ApiError) -> Json:
        # The API's own event has the fields at the top. Its client raises only if they are under "error".
        fields = error.body["error"]
        return fields | error.body | {"type": "error", "sequence_number": next(self._sequence_numbers)}

    def _begin(self, reply: ReplySoFar, *, has_message: bool) -> Iterator[Json]:
        """Send the reasoning and open the message, unless that has been done."""
        if self._has_begun:
            return
        self._has_begun = True
        if reply.reasoning:
            yield from self._reasoning_events(reply.reasoning)
        if has_message:
            yield self._item_event("output_item.added", item=self._message_item([], "in_progress"))
            yield self._part_event("content_part.added", self._message_id, part=_text_part(""))

    def _reasoning_events(self, reasoning: str) -> Iterator[Json]:
        item = _reasoning_item(reasoning)
        (part,) = item["content"]
        yield self._item_event("output_item.added", item=item | {"content": []})
        yield self._part_event("content_part.added", item["id"], part=part | {"text": ""})
        yield self._part_event("reasoning_text.delta", item["id"], delta=reasoning)
        yield self._part_event("reasoning_text.done", item["id"], text=reasoning)
        yield self._part_event("content_part.done", item["id"], part=part)
        yield self._item_done(item)

    def _call_events(self, call: FunctionCall) -> Iterator[Json]:
        item = _call_item(call)
        yield self._item_event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=call.arguments)
        yield self._item_event("function_call_arguments.done", item_id=item["id"], **call.model_dump())
        yield self._item_done(item)

    def _item_done(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._done_items.append(item)
        return event

    def _part_event(self, name: str, item_id: str, /, **fields: Any) -> Json:
        return self._item_event(name, item_id=item_id, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, output_index=len(self._done_items), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _message_item(self, parts: list[Json], status: str) -> Json:
        return {
            "type": "message",
            "id": self._message_id,
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def _finished(self, reply: ChatReply, items: list[Json]) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if reply.finish_reason == "length" else None
        outcome = {"status": _status(reply), "incomplete_details": details, "error": None}
        return self._header | outcome | {"output": items, "usage": usage}


def _status(reply: ChatReply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _reasoning_item(reasoning: str) -> Json:
    content = [{"type": "reasoning_text", "text": reasoning}]
    return {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": content}


def _call_item(call: FunctionCall) -> Json:
    ids = {"id": new_id("fc_"), "call_id": new_id("call_")}
    return {"type": "function_call", "status": "completed"} | ids | call.model_dump()
