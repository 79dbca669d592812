"""Tools for a model whose template knows none: declarations, calls and results become text in the Hermes dialect."""

import json

from tenon.chat.history import INSTRUCTION_ROLES, append_text
from tenon.chat.messages import Message

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{declarations}
</tools>

To call one, reply with its name and its arguments as JSON, in exactly this form:
<tool_call>
{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}
</tool_call>
The result comes back inside <tool_response> tags. If you need no function, answer in plain words."""


def spell_out_tools(messages: list[Message], tools: list[Message] | None) -> list[Message]:
    spelled: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            response = f"<tool_response>\n{message['content']}\n</tool_response>"
            if after_result:
                spelled[-1]["content"] += "\n" + response
            else:
                spelled.append({"role": "user", "content": response})
        else:
            calls = [_call(call["function"]) for call in message.pop("tool_calls", [])]
            spelled.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        after_result = message["role"] == "tool"
    if tools:
        if spelled[0]["role"] not in INSTRUCTION_ROLES:
            spelled.insert(0, {"role": "system"})
        declarations = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        append_text(spelled[0], _INSTRUCTIONS.format(declarations=declarations))
    return spelled


def _call(function: Message) -> str:
    body = json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"
