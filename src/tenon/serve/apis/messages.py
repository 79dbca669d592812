"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import orjson

from tenon.completion import Completion, Piece, ToolCall
from tenon.errors import PromptTooLong
from tenon.serve.apis.call import Call, Served, completion_of, named_event, new_id, read_sampling, read_stops
from tenon.serve.apis.messages_input import read_prompt, signature_of
from tenon.serve.errors import ApiError, Json
from tenon.serve.fields import Fields

# Labels, and hints for Anthropic's own caches and billing. Claude Code does the check that `safeguards` asks for
# itself when the reply has no verdict.
NO_BEARING = (
    "cache_control", "diagnostics", "inference_geo", "metadata", "safeguards", "service_tier", "speed",
    "user_profile_id", "workspace_id",
)  # fmt: skip


def count_tokens(body: Fields, served: Served) -> Json:
    messages, tools, options = read_prompt(body)
    body.skip("model", "max_tokens", *NO_BEARING)
    body.finish()
    try:
        return {"input_tokens": len(served.prompt_ids(messages, tools, options))}
    except PromptTooLong as error:  # which is what a client counts tokens to find out
        return {"input_tokens": error.tokens}


class MessagesCall(Call):
    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        messages, tools, options = read_prompt(body)
        self._hides_thinking = body.data.get("thinking", {}).get("display") == "omitted"
        options |= read_sampling(body) | {"stop": read_stops(body, "stop_sequences")}
        options["max_tokens"] = body.count("max_tokens", 0)
        body.skip(*NO_BEARING)
        body.only("mcp_servers", [])
        body.finish()
        self.jobs = served.chat(messages, tools, options)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": served.name}
        self._index, self._open_kind = -1, ""  # of the stream's last block
        self._hidden: list[str] = []

    def whole(self, pieces: list[Piece]) -> Json:
        reply = completion_of(pieces[0])
        content: list[Json] = []
        if reply.reasoning:
            shown, hidden = ("", reply.reasoning) if self._hides_thinking else (reply.reasoning, "")
            content.append({"type": "thinking", "thinking": shown, "signature": signature_of(hidden)})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [_tool_use(call) | {"input": _input_of(call)} for call in reply.tool_calls]
        return {**self._head, "content": content, **_ending(reply), "usage": self._usage(len(reply.token_ids))}

    def opening(self) -> bytes:
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message=message | {"usage": self._usage(0)})

    def events(self, index: int, piece: Piece) -> bytes:
        events = b""
        if piece.reasoning:
            if self._open_kind != "thinking":
                events += self._start({"type": "thinking", "thinking": "", "signature": ""})
            if self._hides_thinking:
                self._hidden.append(piece.reasoning)
            else:
                events += self._delta("thinking_delta", thinking=piece.reasoning)
        if piece:
            if self._open_kind != "text":
                events += self._start({"type": "text", "text": ""})
            events += self._delta("text_delta", text=piece.text)
        for call in piece.tool_calls:
            events += self._start(_tool_use(call) | {"input": {}})
            events += self._delta("input_json_delta", partial_json=call["function"]["arguments"]) + self._stop()
        if reply := piece.completion:
            events += self._stop()
            events += named_event("message_delta", delta=_ending(reply), usage=self._usage(len(reply.token_ids)))
        return events

    def closing(self) -> bytes:
        return named_event("message_stop")

    def ping(self) -> bytes:
        return named_event("ping")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.for_anthropic()["error"])

    def _start(self, block: Json) -> bytes:
        events = self._stop()
        self._index, self._open_kind = self._index + 1, block["type"]
        return events + named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **delta: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **delta})

    def _stop(self) -> bytes:
        kind, hidden = self._open_kind, "".join(self._hidden)
        self._open_kind, self._hidden = "", []
        signature = self._delta("signature_delta", signature=signature_of(hidden)) if kind == "thinking" else b""
        return signature + named_event("content_block_stop", index=self._index) if kind else b""

    def _usage(self, output_tokens: int) -> Json:
        """Unlike OpenAI's, this API's count of input leaves out what came from the cache."""
        cached = self.jobs[0].cached_tokens
        return {
            "input_tokens": len(self.jobs[0].prompt_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}


def _input_of(call: ToolCall) -> orjson.Fragment:
    """The model's JSON as it is: parsing it and writing it again could round a number."""
    return orjson.Fragment(call["function"]["arguments"])


def _ending(reply: Completion) -> Json:
    reasons = {"tool_calls": "tool_use", "length": "max_tokens"}
    reason = reasons.get(reply.finish_reason, "stop_sequence" if reply.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}
