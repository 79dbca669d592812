"""Reads the prompt of a request to Anthropic's /v1/messages: system, messages, tools and thinking."""

import base64
import json

from tenon.serve.apis.call import read_effort
from tenon.serve.apis.conversation import (
    Conversation,
    content_of,
    forced_call,
    function_tool,
    item_of,
    parts_of,
    refuse_part,
    result_of,
    text_of,
)
from tenon.serve.errors import Json
from tenon.serve.fields import Fields

BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code's differs in every request, which would defeat the cache
SIGNATURE = "tenon:"
# Anthropic's servers would run these, so the model is not told of them.
HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset"
EFFORT_OF_BUDGET = (4096, "low"), (16384, "medium")  # up to this many tokens; beyond them, high


def read_prompt(body: Fields) -> tuple[list[Json], list[Json], Json]:
    """(messages, tools, options)."""
    output = body.section("output_config")
    prompt = _Prompt(read_effort(output, "effort"))
    for tool in body.each("tools"):
        prompt.add_tool(tool)
    for block in parts_of(body, "system"):
        prompt.add_system(text_of(block))
    given = list(body.each("messages"))
    if not given:
        body.refuse("messages", 'must have one or more items like {"role": "user", "content": "Hello"}.')
    last_user = max((index for index, message in enumerate(given) if message.data.get("role") == "user"), default=0)
    for index, message in enumerate(given):
        prompt.add_message(message, in_earlier_turn=index < last_user)
    if not (messages := prompt.conversation.messages):
        body.refuse("messages", "has no content. Add some text.")
    _refuse_edits(body.section("context_management"))
    options = _read_choice(body.section("tool_choice")) | _read_thinking(body.section("thinking"), prompt.effort)
    format = output.section("format") if "format" in output else body.section("output_format")
    options["json_schema"] = _read_schema(format)
    *before, last = messages
    options["continue_final_message"] = bool(before) and last["role"] == "assistant" and "tool_calls" not in last
    return messages, [tool for name, tool in prompt.tools.items() if name not in prompt.withdrawn], options


class _Prompt:
    """A system message may change the tools and the effort part way through, so they are gathered together."""

    def __init__(self, effort: Json) -> None:
        self.conversation, self.effort = Conversation(), effort
        self.tools: dict[str, Json] = {}
        self.withdrawn: set[str] = set()

    def add_system(self, text: str) -> None:
        if text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2].lstrip()  # a proxy may have joined the blocks
        if text:
            self.conversation.say("system", text)

    def add_tool(self, tool: Fields) -> None:
        kind = tool.take("type", str) or "custom"
        if kind.startswith(HOSTED_TOOLS):
            return
        if kind != "custom":
            tool.refuse("type", f"is {kind!r:.60}, a tool that only Anthropic's models know. Give it an input_schema.")
        name, description = tool.need("name", str), tool.take("description", str) or ""
        if examples := tool.take("input_examples", list):
            description += f"\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
        self.tools[name] = function_tool(name, description, tool.need("input_schema", dict), tool.take("strict", bool))
        self.withdrawn.discard(name)

    def add_message(self, message: Fields, in_earlier_turn: bool) -> None:
        role, conversation = message.choice("role", "user", "assistant", "system", required=True), self.conversation
        assert role
        self.effort = read_effort(message.section("output_config"), "effort") or self.effort
        cleared = message.choice("clear_at", "never", "next_user_message") == "next_user_message" and in_earlier_turn
        for block in content_of(message, role):
            match block.need("type", str):
                case "text" if not cleared:
                    conversation.say(role, block.need("text", str))
                case "text" | "redacted_thinking":  # which only Anthropic's models can read
                    pass
                case "image":
                    conversation.say(role, item_of(block, role))
                case "thinking":
                    conversation.think(block.take("thinking", str) or _hidden_thinking(block))
                case "tool_use":
                    conversation.call(block.need("id", str), block.need("name", str), block.take("input", dict) or {})
                case "tool_result":
                    items = result_of(block, "content")
                    if block.take("is_error", bool):
                        items.insert(0, "Error: " + (str(items.pop(0)) if items and isinstance(items[0], str) else ""))
                    conversation.result(block.need("tool_use_id", str), items)
                case "tool_addition":
                    if "definition" in (tool := block.section("tool")):
                        self.add_tool(tool.section("definition"))
                    else:
                        self.withdrawn.discard(tool.need("name", str))
                case "tool_removal":
                    self.withdrawn.add(block.section("tool").need("name", str))
                case kind:
                    refuse_part(block, kind)


def signature_of(hidden_thinking: str) -> str:
    """Clients send a signature back untouched, so it can carry thinking that they asked not to be shown."""
    return SIGNATURE + base64.b64encode(hidden_thinking.encode()).decode()


def _hidden_thinking(block: Fields) -> str:
    signature = block.take("signature", str) or ""
    if not signature.startswith(SIGNATURE):
        return ""  # another server's
    try:
        return base64.b64decode(signature.removeprefix(SIGNATURE), validate=True).decode()
    except ValueError:
        block.refuse("signature", "has been changed. Send it back as it came.")


def _refuse_edits(management: Fields) -> None:
    """Claude Code always sends the one edit that changes nothing."""
    for edit in management.each("edits"):
        keeps_all = edit.data.get("keep") in ("all", {"type": "all"})
        if not (edit.need("type", str).startswith("clear_thinking") and keeps_all):
            edit.refuse("type", "asks the server to edit the history, which is not supported. Remove that edit.")


def _read_choice(choice: Fields) -> Json:
    kind = choice.choice("type", "auto", "any", "tool", "none", required=bool(choice.data))
    single = choice.take("disable_parallel_tool_use", bool)
    chosen = forced_call(choice.need("name", str)) if kind == "tool" else "required" if kind == "any" else kind
    return {"tool_choice": chosen, "parallel_tool_calls": not single}


def _read_thinking(thinking: Fields, effort: Json) -> Json:
    """As in Anthropic's API, a model thinks only when asked to, and a budget is a target, not a limit."""
    kind = thinking.choice("type", "enabled", "adaptive", "between_tools", "disabled", required=bool(thinking.data))
    thinking.take("display", str)  # it bears on the reply, not the prompt
    budget = thinking.count("budget_tokens", 0)
    if kind in (None, "disabled"):
        return {"think": False}
    if budget is not None and not effort:
        effort = {"reasoning_effort": next((word for most, word in EFFORT_OF_BUDGET if budget <= most), "high")}
    return {"think": True} | effort


def _read_schema(format: Fields) -> Json | None:
    return format.need("schema", dict) if format.choice("type", "json_schema", required=bool(format.data)) else None
