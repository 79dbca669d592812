"""From a text, token ids or a chat's messages to the tokens of a prompt."""

import dataclasses
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tenon.chat.attachments import Attachments
from tenon.chat.messages import clean_messages
from tenon.chat.template import ChatTemplate
from tenon.errors import PromptTooLong, TenonError
from tenon.formats.text.tokenizer import Tokenizer
from tenon.frontend.multimodal import MultimodalProcessor, PlacedSpan
from tenon.frontend.options import is_messages
from tenon.frontend.params import RequestParams
from tenon.load.reading import LoadedModel
from tenon.media.sources import Access
from tenon.util.checks import require
from tenon.util.sequences import is_list

MARKUP_TOKENS = 32  # more than templates put between the last message's text and the reply


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt that fits the context, and whose ids are all in the vocabulary."""

    ids: list[int]
    spans: Sequence[PlacedSpan] = ()  # of placeholders, for images and audio
    last_message: int = 0  # see `Request.last_message`


def require_tokenizer(loaded: LoadedModel) -> Tokenizer:
    if loaded.tokenizer is None:
        raise TenonError(f"{loaded.name} has no tokenizer, so it cannot work with text. Give it token ids.")
    return loaded.tokenizer


@dataclass(frozen=True)
class PromptBuilder:
    """Tokenises the prompts of one model. Any number of threads may use it at once."""

    loaded: LoadedModel
    context: int
    multimodal: MultimodalProcessor
    takes_snapshots: bool  # the prefix cache does, so it gains by knowing where a chat's last message starts

    def token_ids(self, prompt: object) -> list[int]:
        """Tokenises or checks a raw prompt. All ids come in this way, so none that is out of range reaches a kernel."""
        if isinstance(prompt, str):
            prompt = require_tokenizer(self.loaded).encode_prompt(prompt, self.context)
        elif is_messages(prompt):
            raise TenonError("These are messages, not a prompt. Pass them to chat or stream.")
        elif not is_list(prompt):
            raise TenonError(f"A prompt is a text or a list of token ids, not {type(prompt).__name__}.")
        ids = prompt.tolist() if isinstance(prompt, np.ndarray) else list(cast(Sequence[Any], prompt))
        if not ids:
            raise TenonError("The prompt is empty. Give it at least one token.")
        if len(ids) > self.context:
            raise PromptTooLong(len(ids), self.context)
        vocab = self.loaded.model.vocab
        if _are_ints_below(ids, vocab):
            return ids
        for token in ids:
            require("A token id", token, 0, vocab - 1, whole=True)
        return [int(token) for token in ids]

    def chat(
        self, template: ChatTemplate, messages: object, tools: object, params: RequestParams, access: Access
    ) -> TokenizedPrompt:
        """Renders messages with the chat template, and tokenises the result."""
        attached = Attachments(messages)
        access = dataclasses.replace(access, cache_salt=params.cache_salt)

        def encode(context: int | None) -> tuple[list[int], list[PlacedSpan]]:
            if not attached.items:
                return template.encode_within(context, messages, tools, params.template_variables), []
            return self.multimodal.tokenize(
                template, attached, tools, variables=params.template_variables, access=access, context=context
            )

        try:
            ids, spans = encode(self.context)
        except PromptTooLong as error:
            if error.at_least:
                error.count = lambda: len(encode(None)[0])
            raise
        if params.prompt_logprobs is not None and self.multimodal.is_bidirectional(spans):
            raise TenonError(
                "prompt_logprobs cannot be given for this model's images, whose tokens see those after them. "
                "Leave out one of the two."
            )
        ids = self.token_ids(ids)
        return TokenizedPrompt(ids, spans, self._before_last_message(ids, attached))

    def _before_last_message(self, ids: list[int], attached: Attachments) -> int:
        """Where the prefix cache should take a snapshot. It is an estimate, and a wrong one only costs time."""
        if not self.takes_snapshots:
            return 0
        text = attached.last_text(clean_messages(attached.messages)[-1])
        return max(len(ids) - len(require_tokenizer(self.loaded).encode(text)) - MARKUP_TOKENS, 0)


def _are_ints_below(values: list[Any], limit: int) -> bool:
    """Whether all are plain ints from 0 up to `limit`. `min` and `max` would take twice as long."""
    if operator.countOf(map(type, values), int) < len(values):
        return False
    try:
        return bool(np.frombuffer(struct.pack(f"{len(values)}I", *values), np.uint32).max() < limit)
    except struct.error:
        return False
