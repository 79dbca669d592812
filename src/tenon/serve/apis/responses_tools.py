"""The tools of /v1/responses. A model knows only plain functions, so the other kinds are dressed as those."""

import json
from dataclasses import dataclass

from tenon.completion import ToolCall
from tenon.serve.apis.call import new_id
from tenon.serve.apis.conversation import forced_call, function_tool
from tenon.serve.errors import Json
from tenon.serve.fields import Fields

# OpenAI's servers would run these, so the model is not told of them. It is told of every deferred tool at once, which
# leaves tool_search nothing to find.
HOSTED = "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class _Origin:
    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, not JSON


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # by the name that the model sees
        self._origins: dict[str, _Origin] = {}

    def add(self, tool: Fields, namespace: str | None = None) -> None:
        kind = tool.need("type", str)
        if kind.startswith(HOSTED):
            return
        if kind not in ("function", "custom", "namespace"):
            tool.refuse("type", f"is {kind!r:.60}, a tool that only OpenAI's models know. Declare it as a function.")
        name, description = tool.need("name", str), tool.take("description", str)
        if kind == "namespace":
            for member in tool.each("tools"):
                self.add(member, flat_name(name, namespace))
            return
        flat, origin = flat_name(name, namespace), _Origin(name, namespace, kind == "custom")
        if self._origins.setdefault(flat, origin) != origin:
            tool.refuse("name", f"gives a second tool the name {flat!r:.100}. Rename one of them.")
        if kind == "function":
            self.functions[flat] = function_tool(
                flat, description, tool.take("parameters", dict), tool.take("strict", bool)
            )
            return
        description = f"{description or ''}\nPut the tool's raw text in `input`."
        if grammar := tool.section("format").take("definition", str):
            description += f" It must follow this grammar:\n{grammar}"
        self.functions[flat] = function_tool(flat, description.lstrip(), FREE_TEXT, None)

    def choose(self, body: Fields) -> tuple[list[Json], str | Json | None]:
        """The functions to offer, and the request's tool_choice in their terms."""
        offered = list(self.functions.values())
        if not body.holds("tool_choice", dict):
            return offered, body.choice("tool_choice", "auto", "none", "required")
        choice = body.section("tool_choice")
        if choice.choice("type", "function", "custom", "allowed_tools", required=True) != "allowed_tools":
            return offered, forced_call(name_in(choice))
        names = {name_in(tool) for tool in choice.each("tools") if "name" in tool}
        allowed = [function for name, function in self.functions.items() if name in names]
        return allowed, choice.choice("mode", "auto", "required")

    def item_of(self, call: ToolCall) -> Json:
        """The model's call as an output item, under the name and of the kind that the client declared."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        origin = self._origins.get(name, _Origin(name))
        item = {"call_id": call["id"], "name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if not origin.is_custom:
            return {"type": "function_call", "id": new_id("fc_"), **item, "arguments": arguments}
        text = json.loads(arguments).get("input")  # if the model wrote something else, the tool can tell it so
        return {
            "type": "custom_tool_call",
            "id": new_id("ctc_"),
            **item,
            "input": text if isinstance(text, str) else arguments,
        }


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def name_in(item: Fields) -> str:
    return flat_name(item.need("name", str), item.take("namespace", str))
