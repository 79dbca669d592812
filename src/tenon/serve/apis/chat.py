"""OpenAI's /v1/chat/completions."""

from tenon.completion import Piece
from tenon.core.sampling import MAX_LOGPROBS
from tenon.serve.apis.attachments import content_from
from tenon.serve.apis.call import Served, read_effort
from tenon.serve.apis.choices import ChoicesCall
from tenon.serve.apis.conversation import content_of, forced_call, function_tool, item_of, result_of, with_verbosity
from tenon.serve.apis.spelling import Spelling
from tenon.serve.errors import Json
from tenon.serve.fields import Fields


class ChatCall(ChoicesCall):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        messages, tools, options = read_chat(body)
        old_limit, limit = body.count("max_tokens", 0), body.count("max_completion_tokens", 0)
        options["max_tokens"] = old_limit if limit is None else limit
        wants_logprobs, top = body.take("logprobs", bool), body.count("top_logprobs", 0, MAX_LOGPROBS)
        if top and not wants_logprobs:
            body.refuse("top_logprobs", "needs logprobs to be true.")
        options["logprobs"] = (top or 0) if wants_logprobs else None
        body.skip("prediction")  # a guess at the reply, meant only to make it faster
        body.only("modalities", ["text"])
        body.only("functions", [], remedy="Use tools.")
        body.only("function_call", "none", remedy="Use tool_choice.")
        body.finish()
        self.jobs = served.chat(messages, tools, self.options | options, self.n)
        self._spelling = Spelling(served) if wants_logprobs else None
        self._calls_sent = [0] * self.n

    def whole_choice(self, index: int, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text or (None if piece.tool_calls else "")}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = piece.tool_calls
        return self._choice(index, piece, "message", message)

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(self.chunk([self._choice(index, Piece(""), "delta", delta)]) for index in range(self.n))

    def chunk_choice(self, index: int, piece: Piece) -> Json | None:
        delta: Json = {"content": piece.text} if piece else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [
                {"index": n, **call} for n, call in enumerate(piece.tool_calls, self._calls_sent[index])
            ]
            self._calls_sent[index] += len(piece.tool_calls)
        if delta or piece.completion or piece.logprobs or self.usage_in_every_chunk:
            return self._choice(index, piece, "delta", delta)
        return None

    def _choice(self, index: int, piece: Piece, key: str, message: Json) -> Json:
        return {"index": index, key: message, "logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}

    def _logprobs(self, piece: Piece) -> Json | None:
        if self._spelling is None or piece.logprobs is None:
            return None
        scored = self._spelling.scored
        content = [
            scored(entry.token_id, entry.logprob) | {"top_logprobs": [scored(*top) for top in entry.top]}
            for entry in piece.logprobs
        ]
        return {"content": content, "refusal": None}


def read_chat(body: Fields) -> tuple[list[Json], list[Json], Json]:
    """All that goes into the prompt: (messages, tools, options)."""
    messages = [_read_message(message) for message in body.each("messages")]
    if not messages:
        body.refuse("messages", 'must have one or more items like {"role": "user", "content": "Hello"}.')
    tools, choice = _read_choice(body, [_read_tool(tool) for tool in body.each("tools")])
    options = read_effort(body, "reasoning_effort") | {
        "tool_choice": choice,
        "parallel_tool_calls": body.take("parallel_tool_calls", bool),
        "continue_final_message": body.take("continue_final_message", bool),
        "template_options": body.take("chat_template_kwargs", dict),
    }
    body.only("add_generation_prompt", not options["continue_final_message"])
    return with_verbosity(messages, body), tools, options


def _read_message(message: Fields) -> Json:
    role = message.need("role", str)
    message.only("audio")
    message.only("function_call", remedy="Use tool_calls.")
    if role == "tool":
        content = content_from(result_of(message, "content"), "\n")
    else:
        content = content_from((item_of(part, role) for part in content_of(message, role)), "")
    return {
        "role": role,
        "content": content or message.take("refusal", str) or "",
        "reasoning_content": message.take("reasoning_content", str) or message.take("reasoning", str),
        "tool_calls": [_read_call(call) for call in message.each("tool_calls")],
        "tool_call_id": message.take("tool_call_id", str),
        "name": message.take("name", str),
    }


def _read_call(call: Fields) -> Json:
    call.choice("type", "function")
    function = call.section("function")
    named = {"name": function.need("name", str), "arguments": function.take("arguments", str, dict)}
    return {"id": call.take("id", str) or "", "type": "function", "function": named}


def _read_tool(tool: Fields) -> Json:
    tool.choice("type", "function")
    function = tool.section("function")
    name, description = function.need("name", str), function.take("description", str)
    return function_tool(name, description, function.take("parameters", dict), function.take("strict", bool))


def _read_choice(body: Fields, tools: list[Json]) -> tuple[list[Json], str | Json | None]:
    if not body.holds("tool_choice", dict):
        return tools, body.choice("tool_choice", "auto", "none", "required")
    choice = body.section("tool_choice")
    if choice.choice("type", "function", "allowed_tools", required=True) == "function":
        return tools, forced_call(choice.section("function").need("name", str))
    allowed = choice.section("allowed_tools")
    names = {tool.section("function").need("name", str) for tool in allowed.each("tools")}
    return [tool for tool in tools if tool["function"]["name"] in names], allowed.choice("mode", "auto", "required")
