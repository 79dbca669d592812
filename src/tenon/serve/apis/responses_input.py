"""Reads the prompt of a request to OpenAI's /v1/responses: instructions, input items, tools and settings."""

from tenon.serve.apis.call import read_effort
from tenon.serve.apis.choices import schema_of
from tenon.serve.apis.conversation import Conversation, content_of, item_of, result_of, text_of, with_verbosity
from tenon.serve.apis.responses_tools import Toolbox, name_in
from tenon.serve.errors import Json
from tenon.serve.fields import Fields

STATELESS = "This server keeps no conversations: send the whole history in input, with store set to false."
HOSTED_CALLS = "web_search_call", "file_search_call", "tool_search_call"  # in a history begun on OpenAI's servers


def read_prompt(body: Fields, toolbox: Toolbox) -> tuple[list[Json], list[Json], Json]:
    """(messages, tools, options)."""
    body.only("previous_response_id", remedy=STATELESS)
    body.only("conversation", remedy=STATELESS)
    for tool in body.each("tools"):
        toolbox.add(tool)
    conversation = Conversation()
    if instructions := body.take("instructions", str):
        conversation.say("system", instructions)
    if body.holds("input", list):
        for item in body.each("input"):
            _read_item(item, conversation, toolbox)
    else:
        conversation.say("user", body.need("input", str, list))
    if not (messages := conversation.messages):
        body.refuse("input", "has no messages. Add one.")
    tools, choice = toolbox.choose(body)
    reasoning, text = body.section("reasoning"), body.section("text")
    reasoning.skip("summary", "generate_summary")  # the reasoning is returned in full
    reasoning.only("mode", "standard")
    reasoning.only("context", "auto", "all_turns")
    format = text.section("format")
    kind = format.choice("type", "text", "json_object", "json_schema", required=bool(format.data))
    options = read_effort(reasoning, "effort") | {
        "json_schema": schema_of(kind, format),
        "tool_choice": choice,
        "parallel_tool_calls": body.take("parallel_tool_calls", bool),
        "template_options": body.take("chat_template_kwargs", dict),
    }
    return with_verbosity(messages, text), tools, options


def _read_item(item: Fields, conversation: Conversation, toolbox: Toolbox) -> None:
    match item.take("type", str) or ("item_reference" if item.data.keys() == {"id"} else "message"):
        case "message":
            role = item.choice("role", "user", "assistant", "system", "developer", required=True)
            assert role
            for part in content_of(item, role):
                conversation.say("system" if role == "developer" else role, item_of(part, role))
        case "agent_message":  # between Codex's agents; nothing encrypts it here, so it is as the model wrote it
            for part in item.each("content"):
                conversation.say("user", part.take("encrypted_content", str) or text_of(part))
        case "reasoning":
            for part in item.each("content" if item.data.get("content") else "summary"):
                conversation.think(part.need("text", str))
        case "function_call":
            conversation.call(item.need("call_id", str), name_in(item), item.take("arguments", str) or "")
        case "custom_tool_call":
            conversation.call(item.need("call_id", str), name_in(item), {"input": item.need("input", str)})
        case "function_call_output" | "custom_tool_call_output":
            conversation.result(item.need("call_id", str), result_of(item, "output"))
        case "additional_tools" | "tool_search_output":
            for tool in item.each("tools"):
                toolbox.add(tool)
        case "item_reference":
            item.refuse("type", f"is 'item_reference', which is not supported. {STATELESS}")
        case kind if kind not in HOSTED_CALLS:
            item.refuse("type", f"is {kind!r:.60}, which is not supported. Remove that item.")
