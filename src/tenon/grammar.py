"""Structured output: from a JSON schema, a regex or a grammar to the tokens that may come next, by llguidance.

Every kind becomes Lark text first, so that a chat dialect can put it after the reasoning, or beside tool calls.
"""

import json
import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, cast

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from tenon.chat.messages import plain_data
from tenon.errors import TenonError
from tenon.formats.tokenizer import Tokenizer, check_text

LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def lark_of(kind: str, given: object) -> str:
    """The grammar that the option `kind` asks for."""
    if kind == "json_schema":
        if not isinstance(given, Mapping):
            raise TenonError(f"json_schema must be a dict, not {type(given).__name__}. Parse it with json.loads.")
        return f"start: %json {json.dumps(plain_data(given, kind))}"
    check_text(given, kind)
    text = cast(str, given)
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(text, 'dw')}/" if text else 'start: ""'
    try:
        return any_to_lark(text)
    except Exception as error:  # its converter has no error type that covers all bad input
        raise TenonError(
            f"grammar is neither Lark with a `start:` rule nor valid GBNF: {_brief(str(error))}. Correct it."
        ) from None


class Matcher:
    """Follows one reply through its grammar: a `Constraint` for its sampler."""

    def __init__(self, inner: llguidance.LLMatcher) -> None:
        self._inner = inner

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy())

    def consume(self, token: int) -> None:
        self._inner.consume_token(token)  # an error lasts, and `mask` reports it

    def mask(self) -> NDArray[np.uint32]:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint32)
        if self._inner.is_error() or not mask.any():
            cause = _brief(self._inner.get_error()) or "no token of this model can continue it"
            raise TenonError(f"The reply cannot follow its grammar any further: {cause}. Simplify the grammar.")
        return mask


class Compiler:
    """For one model. Making it reads the whole vocabulary. Any number of threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_ids: Collection[int]) -> None:
        ends = sorted(token for token in end_ids if 0 <= token < vocab)
        if not ends:
            raise TenonError("This model has no end token, so it cannot end a structured reply. Set its eos_token_id.")
        controls = {control.id: text.encode() for text, control in tokenizer.controls.items()}
        self._tokenizer = tokenizer
        self._tokens = [controls.get(token) or tokenizer.token_bytes(token) for token in range(vocab)]
        view = SimpleNamespace(eos_token_id=ends[0], bos_token_id=None, tokens=self._tokens)
        wrapper = _Wrapper(view, self._spell)
        wrapper.special_token_ids = [*controls, *ends]
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=ends)

    def compile(self, lark: str, subject: str) -> Matcher:
        """Releases the GIL while it works."""
        inner = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=LIMITS)
        if inner.is_error():
            raise TenonError(f"{subject} cannot be compiled: {_brief(inner.get_error())}. Correct or remove that part.")
        return Matcher(inner)

    def _spell(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)


class _Wrapper(llguidance.TokenizerWrapper):
    def __init__(self, view: Any, spell: Any) -> None:
        self.__dict__.update(view.__dict__)
        self.is_tokenizer_wrapper, self._spell = True, spell

    def __call__(self, s: str) -> list[int]:
        return cast(list[int], self._spell(s))


def _brief(message: str) -> str:
    return re.sub(r"\s+", " ", message).strip().rstrip(".")[:400]
