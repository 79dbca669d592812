"""Structured output: from a JSON schema, a regex or a grammar to the tokens that may come next, by llguidance.

Every kind becomes Lark text first, so that a chat dialect can put it after the reasoning, or beside tool calls.
"""

import contextlib
import copy
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, cast

import llguidance
import numpy as np
from numpy.typing import NDArray

from tenon.chat.messages import plain_data
from tenon.chat.structured.gbnf import to_lark
from tenon.chat.structured.json_rules import answer_grammar
from tenon.chat.structured.regex_cursor import Automaton, automaton_of, regex_lark
from tenon.chat.structured.rules import cause_of
from tenon.chat.structured.unique import CAPTURE, Repeat, Watch
from tenon.chat.structured.values import Value, Values
from tenon.errors import TenonError
from tenon.formats.text.tokenizer import Tokenizer, check_text
from tenon.frontend.mask_cache import MaskCache, MaskReuse
from tenon.util import machine
from tenon.util.forking import ForkSafeLock, watch_forks
from tenon.util.interrupts import interrupts_held
from tenon.util.maths import ceil_div
from tenon.util.recent import Recent

LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)  # an item for each optional key
MAX_RULES = 200_000  # and groups in brackets
MIN_PARALLEL, PARALLEL_SECONDS = 4, 1.5e-3  # fewer masks, or less work, do not pay for waking the threads
QUICK_MASK_SECONDS = 12e-6  # nor do any number of masks that are as quick as a repeated one
TRIAL_SECONDS = 300e-6  # on one core, by which the rest is judged
MAX_THREADS = 12
FUELLED_TOKENS = 128  # llguidance's lexer spends fuel on each token, and gets more only when it makes a mask
PROMPTS_PER_LEXER = 16  # they share its compiling and the states that it finds, but take turns to make their masks
_OPEN_TEXT = 1000  # a string in which more tokens than this are allowed counts as free text
_REMEMBERED_TEXTS, _REMEMBERED_LENGTH = 4096, 256  # of those that grammars force, such as keys
_STACK_PER_RULE = 4096  # bytes: llguidance compiles a rule by recursion into those that it uses
_USUAL_STACK = 2 << 20
_KEPT_GRAMMARS, _KEPT_LENGTH = 16, 50_000  # a batch's prompts, or a client's requests, mostly have the same
_setting_stack_size = ForkSafeLock()


class Grammar(NamedTuple):
    lark: str
    answer: Value | Automaton | None = None  # what it allows, in a form whose states can be told apart


_grammars = Recent[Grammar](_KEPT_GRAMMARS)


def grammar_of(kind: str, given: object, owner: str = "") -> Grammar:
    """The grammar that the option `kind` asks for. What is kept for one `owner` serves no other, who could time it."""
    if kind == "json_schema":
        if not isinstance(given, Mapping):
            raise TenonError(f"json_schema must be a dict, not {type(given).__name__}. Parse it with json.loads.")
        schema = plain_data(given, kind)

        def make() -> Grammar:
            value = Values(schema, kind, strict=True).whole(schema)
            return Grammar(answer_grammar(value), value)

        try:
            key = repr(schema)
        except ValueError:  # a number has too many digits to print
            return make()
        return _grammars.get((owner, kind, key), make) if len(key) <= _KEPT_LENGTH else make()
    check_text(given, kind)
    text = cast(str, given)
    if kind == "regex":
        if len(text) > _KEPT_LENGTH:
            return Grammar(regex_lark(text))
        return _grammars.get((owner, kind, text), lambda: Grammar(regex_lark(text), automaton_of(text)))
    return Grammar(to_lark(text))


class Matcher:
    """Follows one reply through its grammar: a `Constraint` for its sampler.

    Its copies share its lexer. A mask is made when one is next asked for, of this or any other matcher. While it can
    reuse masks, llguidance is left behind.
    """

    # Without slots, a copy's attributes take twice as long to read. So it is for the cursors too.
    __slots__ = "_batcher", "_compile", "_consumed", "_fuelled", "_inner", "_mask", "_reuse", "_tokens"

    def __init__(
        self, compile: Callable[[], llguidance.LLMatcher], batcher: "_MaskBatcher", reuse: MaskReuse | None
    ) -> None:
        self._inner = compile()
        self._compile: Callable[[], llguidance.LLMatcher] | None = compile  # None once it has compiled for itself
        self._batcher = batcher
        self._reuse = reuse
        self._tokens: list[int] = []  # but for some that changed nothing
        self._consumed = 0  # how many of those `_inner` has
        self._fuelled = 0  # and had when it last made a mask
        self._mask: NDArray[np.uint32] | None = None  # None until it is computed, and after an error

    def copy(self) -> "Matcher":
        self._catch_up()
        twin = copy.copy(self)
        twin._inner, twin._tokens = self._inner.deep_copy(), self._tokens.copy()
        twin._reuse = self._reuse.copy() if self._reuse else None
        return twin

    def consume(self, token: int) -> None:
        """An error lasts, and `mask` reports it."""
        if self._mask is None:
            self._batcher.waiting.pop(self, None)
        reuse = self._reuse
        self._mask = reuse.read(token, self._inner) if reuse else None
        if reuse and self._mask is not None:
            if not reuse.is_loop:
                self._tokens.append(token)
            return
        self._tokens.append(token)
        self._batcher.waiting[self] = None
        if not (reuse and reuse.state):  # or another reply may make the mask for both
            self._catch_up()

    def _catch_up(self) -> None:
        while self._consumed < len(self._tokens):
            if self._consumed == self._fuelled + FUELLED_TOKENS:
                self._fuelled = self._consumed
                with interrupts_held():
                    self._inner.compute_bitmask()
            behind = self._tokens[self._consumed : self._fuelled + FUELLED_TOKENS]
            self._consumed += len(behind)
            self._inner.consume_tokens(behind)

    def mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            self._batcher.compute(self)
        if self._mask is None and not self._recovers():
            cause = cause_of(self._inner.get_error())
            if not cause or cause.startswith("NoExtension"):
                raise TenonError("The grammar leads to a point where no token can follow. Check that it can be met.")
            raise TenonError(f"The grammar is too complex to follow: {cause}. Simplify it.")
        assert self._mask is not None
        return self._mask

    def _recovers(self) -> bool:
        """Tries again with a lexer of its own, since another reply may have taken the shared one past its limits."""
        if self._compile and self._tokens:
            self._inner, self._consumed, self._fuelled, self._compile = self._compile(), 0, 0, None
            self._batcher.compute(self)
        return self._mask is not None


class _MaskBatcher:
    """Computes the masks of all the matchers that have taken a token, on several cores once they prove slow."""

    def __init__(self, vocab: int) -> None:
        self.waiting: dict[Matcher, None] = {}  # only steps add to it, and they run one at a time
        self._words = ceil_div(vocab, 32)
        self._executor: llguidance.LLExecutor | None = None
        self._orphans: list[llguidance.LLExecutor | None] = []
        watch_forks(self)

    def compute(self, matcher: Matcher) -> None:
        """Gives `matcher` its mask, and if it is one of those that wait, the others too."""
        matchers = [matcher]
        if matcher in self.waiting:
            matchers, self.waiting = list(self.waiting), {}
        one_of_each_state = {(one._reuse and one._reuse.state) or one: one for one in matchers}
        self._make(list(one_of_each_state.values()))
        for one in matchers:
            if one._mask is None and one._reuse:
                one._mask = one._reuse.find()
        if rest := [one for one in matchers if one._mask is None]:
            self._make(rest)

    def _make(self, matchers: list[Matcher]) -> None:
        masks = np.empty((len(matchers), self._words), np.uint32)
        address, size = masks.ctypes.data, 4 * self._words
        with interrupts_held():  # llguidance calls `_Vocabulary`, and would take Ctrl-C there for a grammar's fault
            for one in matchers:
                one._catch_up()
                one._fuelled = one._consumed
            started = time.perf_counter()
            for row, one in enumerate(matchers):
                if row and _pays_for_threads(time.perf_counter() - started, row, len(matchers) - row):
                    self._executor = self._executor or llguidance.LLExecutor(min(machine.cores(), MAX_THREADS))
                    rest = [(matchers[index]._inner, index) for index in range(row, len(matchers))]
                    self._executor.unsafe_compute_mask_ptr(rest, address, size, len(matchers))
                    break
                one._inner.unsafe_compute_mask_ptr(address + row * size, size)
            for one, mask in zip(matchers, masks, strict=True):
                if not one._inner.is_error():
                    one._mask = one._reuse.keep(mask, one._inner) if one._reuse else mask

    def after_fork(self) -> None:
        """Sets aside the executor, whose threads a child process does not have. Freeing it would take their locks."""
        self._orphans.append(self._executor)
        self._executor = None


def _pays_for_threads(seconds: float, made: int, left: int) -> bool:
    each = seconds / made
    is_slow = seconds > TRIAL_SECONDS and each > QUICK_MASK_SECONDS
    return is_slow and left >= MIN_PARALLEL and each * left > PARALLEL_SECONDS


class _UniqueMatcher(Matcher):
    """A matcher that also masks the tokens which would repeat a unique array's item, or an object's key."""

    def __init__(
        self,
        compile: Callable[[], llguidance.LLMatcher],
        batcher: _MaskBatcher,
        reuse: MaskReuse | None,
        vocabulary: "_Vocabulary",
    ) -> None:
        super().__init__(compile, batcher, reuse)
        self._vocabulary = vocabulary
        self._captures = 0  # how many of llguidance's have been looked at
        self._has_repeated = False
        self._watches: list[Watch] = []

    def consume(self, token: int) -> None:
        text = b"" if token in self._vocabulary.specials else self._vocabulary.tokens[token]
        if b"[" not in text and b"{" not in text:
            self._advance(token, text)
            return
        for byte in text:  # to see which bracket the grammar marks
            self._advance(self._vocabulary.of_byte[byte], bytes([byte]))
            if byte in b"[{":
                self._catch_up()
                new = self._inner.get_captures()[self._captures :]
                self._captures += len(new)
                item_rules = {name.removeprefix(CAPTURE) for name, _ in new if name.startswith(CAPTURE)}
                if item_rules:
                    self._watches = [*self._watches, Watch(item_rules.pop() if len(item_rules) == 1 else "")]

    def mask(self) -> NDArray[np.uint32]:
        mask = super().mask()
        if self._watches:
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
            for watch in self._watches:
                is_open = watch.in_string and np.count_nonzero(allowed) > _OPEN_TEXT
                trial = replace(watch, item_rule="") if is_open else watch  # open text cannot run out of new items
                for token in self._suspects(watch, allowed):
                    try:
                        trial.after(self._vocabulary.tokens[token])
                    except Repeat:
                        allowed[token] = 0
            mask = np.packbits(allowed, bitorder="little").view(np.uint32)
        if self._has_repeated or not mask.any():
            raise TenonError(
                "The model could only go on by repeating an item under uniqueItems, or a key. Try again, say in the "
                "prompt that they must differ, or check that the schema allows enough different ones."
            )
        return mask

    def _advance(self, token: int, text: bytes) -> None:
        super().consume(token)
        try:
            self._watches = [after for watch in self._watches if (after := watch.after(text))]
        except Repeat:
            self._has_repeated = True

    def _suspects(self, watch: Watch, allowed: NDArray[np.uint8]) -> list[int]:
        """The allowed tokens that might end an item, or lead to where only a repeat can follow."""
        vocabulary = self._vocabulary
        ending = vocabulary.quoted if watch.in_string else vocabulary.delimiting
        leading = [token for text in watch.dead_ends() for token in vocabulary.by_text.get(text.lstrip(), ())]
        return [*ending[allowed[ending] == 1].tolist(), *leading]


class Compiler:
    """Compiles grammars for one model. Making it reads the whole vocabulary. Many threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_ids: Collection[int]) -> None:
        ends = sorted(token for token in end_ids if 0 <= token < vocab)
        if not ends:
            raise TenonError("This model has no end token, so it cannot end a structured reply. Set its eos_token_id.")
        self._vocabulary = vocabulary = _Vocabulary(tokenizer, vocab, ends)
        self._index = llguidance.LLTokenizer(vocabulary, eos_token=ends)
        self._batcher = _MaskBatcher(self._index.vocab_size)
        self._masks = MaskCache(vocabulary.tokens, vocabulary.specials, vocabulary.of_byte, vocabulary)
        self._compiled = Recent[list[Matcher]](_KEPT_GRAMMARS)  # one matcher, for each prompt that may still share it
        watch_forks(self)

    def compile(self, lark: str, subject: str, owner: str = "", answer: Value | Automaton | None = None) -> Matcher:
        """A matcher at the start of a Lark grammar. Compiling does not hold the GIL. An error names `subject`.

        `answer` lets masks be reused, if the grammar is as `MaskReuse` needs it.
        """
        kept = self._compiled.get((owner, lark), list) if len(lark) <= _KEPT_LENGTH else []
        with contextlib.suppress(IndexError):
            return kept.pop().copy()
        compile = partial(self._compile, lark, subject)
        reuse = MaskReuse(self._masks, owner, lark, answer) if answer else None
        if f'[capture="{CAPTURE}' in lark:
            matcher: Matcher = _UniqueMatcher(compile, self._batcher, reuse, self._vocabulary)
        else:
            matcher = Matcher(compile, self._batcher, reuse)
        self._batcher.compute(matcher)  # once for all its copies
        kept[:] = [matcher] * (PROMPTS_PER_LEXER - 1)
        return matcher.copy()

    def _compile(self, lark: str, subject: str) -> llguidance.LLMatcher:
        rules = sum(map(lark.count, "\n(["))
        if rules > MAX_RULES:
            raise TenonError(f"{subject} makes more than {MAX_RULES:,} rules and groups. Simplify it.")
        make = partial(llguidance.LLMatcher, self._index, lark, log_level=0, limits=LIMITS)
        inner = make() if rules * _STACK_PER_RULE < _USUAL_STACK else _with_stack(rules * _STACK_PER_RULE, make)
        if inner.is_error():
            raise TenonError(f"{subject} cannot be compiled: {cause_of(inner.get_error())}. Correct or simplify it.")
        return inner

    def after_fork(self) -> None:
        """Forgets the kept matchers, as a thread that the child process does not have may hold a lexer's lock."""
        self._compiled = Recent(_KEPT_GRAMMARS)


def _with_stack(size: int, make: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """Calls `make` on a thread with `size` more bytes of stack, because an overflow would end the process."""
    with ThreadPoolExecutor(1) as pool:
        with _setting_stack_size:
            before = threading.stack_size(size + _USUAL_STACK)
            try:
                made = pool.submit(make)
            except RuntimeError as error:
                raise TenonError(f"There is no memory to compile so large a grammar: {error}. Simplify it.") from None
            finally:
                threading.stack_size(before)
        return made.result()


class _Vocabulary(llguidance.TokenizerWrapper):
    """A tokenizer as llguidance reads it. No text matches a special token: a grammar has to name it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, ends: list[int]) -> None:
        controls = {control.id: text.encode() for text, control in tokenizer.controls.items()}
        self.tokens = [controls.get(token) or tokenizer.token_bytes(token) for token in range(vocab)]
        self.special_token_ids = [*controls, *ends]
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self.is_tokenizer_wrapper = True
        self.of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._tokenizer = tokenizer
        self.specials = frozenset(self.special_token_ids)
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._spell)

    @cached_property
    def quoted(self) -> NDArray[np.intp]:
        """The tokens that hold a quotation mark."""
        return np.flatnonzero([b'"' in text for text in self.tokens])

    @cached_property
    def delimiting(self) -> NDArray[np.intp]:
        """The tokens that can end a JSON value from outside a string."""
        return np.flatnonzero([bool(re.search(rb'[]",}]|\S\s|\s$', text)) for text in self.tokens])

    @cached_property
    def by_text(self) -> dict[bytes, list[int]]:
        """The tokens that have each text, not counting the white space at its start."""
        found = defaultdict(list)
        for token, text in enumerate(self.tokens):
            found[text.lstrip()].append(token)
        return found

    def __call__(self, s: str) -> list[int]:
        """Tokenises text that a grammar forces, so that the model is held to the tokens that it was trained on."""
        return self._remembered(s) if len(s) <= _REMEMBERED_LENGTH else self._spell(s)

    def _spell(self, s: str) -> list[int]:
        """Tokens that spell `s` exactly. Those of a tokenizer that normalises text may not: then it is byte by byte."""
        for lead in "", "\n":  # SentencePiece adds a space to the start of a text, so give it another start
            ids = self._tokenizer.encode(lead + s)
            for kept in ids, ids[1:], ids[2:]:
                if b"".join(self.tokens[id] for id in kept if id < len(self.tokens)) == s.encode():
                    return kept
        return [self.of_byte[byte] for byte in s.encode()]
