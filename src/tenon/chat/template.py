"""From messages to a prompt, by the model's own chat template."""

import re
import secrets
import sys
from functools import cached_property
from typing import Any

from tenon.chat.messages import clean_messages, clean_tools, plain_data
from tenon.errors import TenonError
from tenon.formats.tokenizer import Tokenizer, check_text


class ChatTemplate:
    """`source` is Jinja text that replaces the checkpoint's template. Any number of threads may use one at once."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is not None:
            check_text(source, "chat_template")
        self._tokenizer = tokenizer
        self._sources = tokenizer.chat_templates if source is None else {"default": source}
        self._quoting = _Quoting(tokenizer)

    def render(self, messages: object, tools: object = None, **variables: object) -> str:
        """The prompt as text, up to where the reply begins. For the model use `encode`: text cannot tell a control
        token from a quotation of one."""
        return self._run(self._inputs(messages, tools, variables))

    def encode(self, messages: object, tools: object = None, **variables: object) -> list[int]:
        """The prompt as ids. Control tokens come only from the template, whatever the messages quote."""
        text = self._run(self._quoting.hide(self._inputs(messages, tools, variables)))
        texts, control_ids = self._tokenizer.split(text)
        ids = self._tokenizer.encode_parts([self._quoting.reveal(text) for text in texts], control_ids)
        if self._tokenizer.bos_id in control_ids and ids[0] != self._tokenizer.bos_id:
            return ids  # the template has its own place for the BOS
        return self._tokenizer.with_bos(ids)

    def _inputs(self, messages: object, tools: object, variables: dict[str, object]) -> dict[str, Any]:
        inputs = {name: plain_data(value, name) for name, value in variables.items()}
        return inputs | {"messages": clean_messages(messages), "tools": clean_tools(tools)}

    def _run(self, inputs: dict[str, Any]) -> str:
        from tenon.chat import sandbox  # Jinja is slow to import, and a raw prompt does not need it

        source = self._source(with_tools=inputs["tools"] is not None)
        if "developer" not in source:  # OpenAI's newer name for the system role, which older templates would drop
            for message in inputs["messages"]:
                if message["role"] == "developer":
                    message["role"] = "system"
        defaults = {"add_generation_prompt": True, "documents": None, **self._tokenizer.named_tokens}
        text = sandbox.render(source, defaults | inputs)
        check_text(text, "The chat template's output")
        return text

    def _source(self, with_tools: bool) -> str:
        source = self._sources.get("tool_use" if with_tools and "tool_use" in self._sources else "default")
        if source is None:
            raise TenonError(
                "This model has no chat template, so it may be a base model. Give it a plain prompt, or pass "
                "chat_template= with the text of a Jinja template."
            )
        if "messages" not in source:
            raise TenonError(
                f"The chat template {source!r:.60} never uses `messages`. Pass chat_template= with the text of a "
                "Jinja template."
            )
        return source.removeprefix("\ufeff")


class _Quoting:
    """Carries quoted markers through a template in disguise, so that those in its output are all its own.

    A marker's first character is replaced by a secret number and that character's code. Digits come through whatever
    a template does to text (trim, upper, tojson). All else stays as it is, since templates look inside messages.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._secret = f"{secrets.randbelow(10**30):030}"
        self._disguised = re.compile(self._secret + "([0-9]{7})")

    def hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        starts = {start for start, _ in self._tokenizer.find_controls(value)} | self._unfinished_markers(value)
        pieces, done = [], 0
        for start in sorted(starts):
            pieces += [value[done:start], f"{self._secret}{ord(value[start]):07}"]
            done = start + 1
        return "".join(pieces) + value[done:]

    def reveal(self, text: str) -> str:
        return self._disguised.sub(lambda match: chr(min(int(match[1]), sys.maxunicode)), text)

    def _unfinished_markers(self, text: str) -> set[int]:
        """Where `text` ends in the first part of a marker, which whatever the template writes next could complete."""
        text = text.rstrip()
        return {len(text) - n for n in range(1, min(len(text), self._longest) + 1) if text[-n:] in self._prefixes}

    @cached_property
    def _prefixes(self) -> frozenset[str]:
        # A marker that starts with a letter is left out: its first part ends ordinary words, such as the roles.
        markers = [marker for marker in self._tokenizer.controls if not marker[0].isalnum()]
        return frozenset(marker[:n] for marker in markers for n in range(1, min(len(marker), 256)))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._prefixes), default=0)
