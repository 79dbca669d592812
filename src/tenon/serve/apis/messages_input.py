"""Reads the prompt of a request to Anthropic's /v1/messages: system, messages, tools and thinking."""

import base64

from tenon.serve.apis.call import read_effort
from tenon.serve.apis.conversation import (
    Conversation,
    content_of,
    forced_call,
    function_tool,
    parts_of,
    refuse_part,
    result_text,
    text_of,
)
from tenon.serve.errors import Json
from tenon.serve.fields import Fields

BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code's differs in every request, which would defeat the cache
SIGNATURE = "tenon:"
HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset"
EFFORT_OF_BUDGET = (4096, "low"), (16384, "medium")  # up to this many tokens; beyond them, high


def read_prompt(body: Fields) -> tuple[list[Json], list[Json], Json]:
    """(messages, tools, options)."""
    conversation = Conversation()
    for block in parts_of(body, "system"):
        if (text := text_of(block)).startswith(BILLING_HEADER):
            text = text.partition("\n")[2].lstrip()  # a proxy may have joined the blocks
        if text:
            conversation.say("system", text)
    if not body.data.get("messages"):
        body.refuse("messages", 'must have one or more items like {"role": "user", "content": "Hello"}.')
    for message in body.each("messages"):
        _read_message(message, conversation)
    if not (messages := conversation.messages):
        body.refuse("messages", "has no content. Add some text.")
    for edit in body.section("context_management").each("edits"):
        if not edit.need("type", str).startswith("clear_thinking") or edit.data.get("keep") not in (
            "all",
            {"type": "all"},
        ):
            edit.refuse("type", "asks the server to edit the history, which is not supported. Remove that edit.")
    tools = [tool for entry in body.each("tools") if (tool := _read_tool(entry))]
    output = body.section("output_config")
    options = _read_choice(body.section("tool_choice")) | _read_thinking(body.section("thinking"), output)
    options["json_schema"] = _read_schema(
        output.section("format") if "format" in output else body.section("output_format")
    )
    *before, last = messages
    if before and last["role"] == "assistant" and "tool_calls" not in last:  # the client has begun the reply itself
        options["continue_final_message"] = True
    return messages, tools, options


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


def _read_message(message: Fields, conversation: Conversation) -> None:
    role = message.choice("role", "user", "assistant", "system", required=True)
    assert role
    for block in content_of(message, role):
        match block.need("type", str):
            case "text":
                conversation.say(role, block.need("text", str))
            case "thinking":
                conversation.think(block.take("thinking", str) or _hidden_thinking(block))
            case "redacted_thinking":
                pass  # only Anthropic's models can read it
            case "tool_use":
                conversation.call(block.need("id", str), block.need("name", str), block.take("input", dict) or {})
            case "tool_result":
                label = "Error: " if block.take("is_error", bool) else ""
                conversation.result(block.need("tool_use_id", str), label + result_text(block, "content"))
            case kind:
                refuse_part(block, kind)


def _read_tool(tool: Fields) -> Json | None:
    """None for a tool that Anthropic's servers would run. The model is not told of it."""
    kind = tool.take("type", str) or "custom"
    if kind.startswith(HOSTED_TOOLS):
        return None
    if kind != "custom":
        tool.refuse(
            "type", f"is {kind!r:.60}, a tool that only Anthropic's models know. Describe it by an input_schema."
        )
    name, description = tool.need("name", str), tool.take("description", str)
    return function_tool(name, description, tool.need("input_schema", dict), tool.take("strict", bool))


def _read_choice(choice: Fields) -> Json:
    kind = choice.choice("type", "auto", "any", "tool", "none", required=bool(choice.data))
    return {
        "tool_choice": forced_call(choice.need("name", str))
        if kind == "tool"
        else "required"
        if kind == "any"
        else kind,
        "parallel_tool_calls": False if choice.take("disable_parallel_tool_use", bool) else None,
    }


def _read_thinking(thinking: Fields, output: Fields) -> Json:
    """As in Anthropic's API, a model thinks only when asked to, and a budget is a target, not a limit."""
    kind = thinking.choice("type", "enabled", "adaptive", "between_tools", "disabled", required=bool(thinking.data))
    thinking.take("display", str)  # it bears on the reply, not the prompt
    budget, effort = thinking.count("budget_tokens", 0), read_effort(output, "effort")
    if kind in (None, "disabled"):
        return {"think": False}
    if budget is not None and not effort:
        effort = {"reasoning_effort": next((word for most, word in EFFORT_OF_BUDGET if budget <= most), "high")}
    return {"think": True} | effort


def _read_schema(format: Fields) -> Json | None:
    return format.need("schema", dict) if format.choice("type", "json_schema", required=bool(format.data)) else None
