"""Structured output: from a JSON schema, a regex or a grammar to the tokens that may come next, by llguidance.

Every kind becomes Lark text first, so that a chat dialect can put it after the reasoning, or beside tool calls.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from tenon.chat.messages import plain_data
from tenon.errors import TenonError
from tenon.formats.tokenizer import Tokenizer, check_text

LIMITS = llguidance.LLParserLimits(verbose_errors=False)
JSON_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}  # bounded, or a small model may write blank lines for ever
MOST_PARTS_TRIED = 1000  # when looking for the part of a schema that is at fault


def lark_of(kind: str, given: object) -> str:
    """The grammar that the option `kind` asks for."""
    if kind == "json_schema":
        if not isinstance(given, Mapping):
            raise TenonError(f"json_schema must be a dict, not {type(given).__name__}. Parse it with json.loads.")
        try:
            return f"start: %json {json.dumps(plain_data(given, kind) | {'x-guidance': JSON_STYLE}, allow_nan=False)}"
        except ValueError as error:
            raise TenonError(f"json_schema is not JSON: {error}. Remove that value.") from None
    check_text(given, kind)
    text = cast(str, given)
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(text, 'dw')}/" if text else 'start: ""'
    try:
        return any_to_lark(text)
    except Exception as error:  # its converter has no error type that covers all bad input
        raise TenonError(
            f"grammar is neither Lark with a `start:` rule nor valid GBNF: {_cause(str(error))}. Correct it."
        ) from None


class Matcher:
    """Follows one reply through its grammar: a `Constraint` for its sampler."""

    def __init__(self, inner: llguidance.LLMatcher, vocab: int) -> None:
        self._inner, self._vocab = inner, vocab

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy(), self._vocab)

    def consume(self, token: int) -> None:
        self._inner.consume_token(token)  # an error lasts, and `mask` reports it

    def mask(self) -> NDArray[np.uint32]:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint32, count=-(-self._vocab // 32))
        if self._inner.is_error() or not mask.any():
            cause = _cause(self._inner.get_error())
            if "KeyboardInterrupt" in cause:  # it arrived while llguidance was calling `_Vocabulary`
                raise KeyboardInterrupt
            if not cause or cause.startswith("NoExtension"):
                raise TenonError("The grammar leads to a point where no token can follow. Check that it can be met.")
            raise TenonError(f"The grammar is too complex to follow: {cause}. Simplify it.")
        return mask


class Compiler:
    """For one model. Making it reads the whole vocabulary. Any number of threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_ids: Collection[int]) -> None:
        ends = sorted(token for token in end_ids if 0 <= token < vocab)
        if not ends:
            raise TenonError("This model has no end token, so it cannot end a structured reply. Set its eos_token_id.")
        self._vocabulary = llguidance.LLTokenizer(_Vocabulary(tokenizer, vocab, ends), eos_token=ends)

    def compile(self, lark: str, subject: str, schemas: Mapping[str, object]) -> Matcher:
        """Releases the GIL while it works. An error names the part of `schemas` that is at fault, or else `subject`."""
        inner = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=LIMITS)
        if inner.is_error():
            cause = _cause(inner.get_error())
            part = next((name + path for name, schema in schemas.items() for path in _faults(schema, cause)), subject)
            raise TenonError(f"{part:.300} cannot be compiled: {cause}. Correct or remove that part.")
        return Matcher(inner, self._vocabulary.vocab_size)


class _Vocabulary(llguidance.TokenizerWrapper):
    """A tokenizer as llguidance reads it. No text matches a special token: a grammar has to name it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, ends: list[int]) -> None:
        controls = {control.id: text.encode() for text, control in tokenizer.controls.items()}
        self.tokens = [controls.get(token) or tokenizer.token_bytes(token) for token in range(vocab)]
        self.special_token_ids, self.eos_token_id, self.bos_token_id = [*controls, *ends], ends[0], None
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self.is_tokenizer_wrapper, self._tokenizer = True, tokenizer

    def __call__(self, s: str) -> list[int]:
        """Where a grammar leaves no choice of text, the model is held to these, the tokens that it was trained on.

        They must spell `s` exactly. A tokenizer that normalises text may not, and then it is spelt byte by byte.
        """
        for lead in "", "\n":  # SentencePiece adds a space to the start of a text, so give it another start
            ids = self._tokenizer.encode(lead + s)
            for kept in ids, ids[1:], ids[2:]:
                if b"".join(self.tokens[id] for id in kept if id < len(self.tokens)) == s.encode():
                    return kept
        return [self._of_byte[byte] for byte in s.encode()]


def _faults(schema: Any, cause: str) -> Iterator[str]:
    """The paths of the parts of `schema` that by themselves fail for `cause`, the innermost first."""
    tries = itertools.count()
    shared = {key: schema[key] for key in ("$defs", "definitions") if isinstance(schema, dict) and key in schema}

    def search(part: Any, path: str) -> Iterator[str]:
        if not isinstance(part, dict) or next(tries) > MOST_PARTS_TRIED:
            return
        if _cause(llguidance.LLMatcher.validate_grammar(f"start: %json {json.dumps(shared | part)}")) != cause:
            return
        for key, value in part.items():
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                for name, child in value.items():
                    yield from search(child, f"{path}.{key}.{name}")
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
                for index, child in enumerate(value):
                    yield from search(child, f"{path}.{key}[{index}]")
            elif key in ("items", "additionalProperties"):
                yield from search(value, f"{path}.{key}")
        yield path

    return search(schema, "")


def _cause(message: str) -> str:
    """One short line, without the places in the Lark text, which the user may never have seen."""
    message = re.split(r"\n *\d+ \| |<non-verbose/>", message)[0]
    message = re.sub(r"(at )?\d+\(\d+\): |failed to compile JSON schema: |Enable 'coerce_one_of'.*", "", message)
    return " ".join(message.split()).rstrip(".")[:300]
