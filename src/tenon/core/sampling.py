"""How a request chooses its tokens. The choosing itself is native: `backends/reference.py` has it in plain form."""

import copy
import dataclasses
import functools
import math
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tenon.errors import TenonError
from tenon.util.checks import require
from tenon.util.maths import ceil_div

MAX_LOGPROBS = 20
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow, and would choose the same token
BIAS_LIMIT = 1e9  # an infinite bias is clipped to this, so that logits stay finite
BANNED = -1e30  # the bias of a token that must not be chosen, which no other bias outweighs
ENTRY = np.dtype([("token", "<i8"), ("value", "<f8")])  # of a table, which has them in the order of their tokens
SETTINGS = struct.Struct("<Q2i6f")  # a sampler's, as a GPU takes them
TOKEN_BYTES = 4
MAX_RECENT = 256  # tokens that kernels count by themselves


@dataclass(frozen=True)
class Sampling:
    """A request's settings. In order: penalties and bias, temperature, top-k, top-p, min-p. Ties are all kept."""

    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the reply
    presence_penalty: float = 0.0  # on tokens of the reply
    frequency_penalty: float = 0.0  # on tokens of the reply, for each time
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # report the chosen token's, and this many of the best; before all of the above

    def check(self, vocab: int) -> None:
        """Raises TenonError for a setting that is out of range."""
        require("temperature", self.temperature, 0, 1e6)
        require("top_k", self.top_k, 0, math.inf, whole=True)
        require("top_p", self.top_p, 0, 1)
        require("min_p", self.min_p, 0, 1)
        require("repetition_penalty", self.repetition_penalty, 0.01, 100)
        require("presence_penalty", self.presence_penalty, -100, 100)
        require("frequency_penalty", self.frequency_penalty, -100, 100)
        require("seed", self.seed, -math.inf, math.inf, whole=True)
        if self.logprobs is not None:
            require("logprobs", self.logprobs, 0, min(MAX_LOGPROBS, vocab), whole=True)
        if not isinstance(self.logit_bias, Mapping):
            raise TenonError("logit_bias must be a mapping from token ids to numbers.")
        for token, bias in self.logit_bias.items():
            require("A token id in logit_bias", token, 0, vocab - 1, whole=True)
            require("A value in logit_bias", bias, -math.inf, math.inf)

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @functools.cached_property
    def with_logprob(self) -> "Sampling":
        return dataclasses.replace(self, logprobs=0)


class Constraint(Protocol):
    """A grammar, as sampling sees it. A mask has bit t % 32 of word t // 32 set if token t may come next."""

    def mask(self) -> NDArray[np.uint32] | None:
        """The tokens that may come next, or None for any. It allows at least one, or raises TenonError."""

    def consume(self, token: int) -> None: ...

    def copy(self) -> "Constraint": ...


class Bias:
    """`logit_bias`, and tokens that are never chosen, packed once for all the replies of a call."""

    def __init__(self, logit_bias: Mapping[int, float], banned: Collection[int] = ()) -> None:
        self.shifts = {int(token): float(min(max(bias, -BIAS_LIMIT), BIAS_LIMIT)) for token, bias in logit_bias.items()}
        self.shifts |= dict.fromkeys(banned, BANNED)
        self.table = _table(self.shifts)


class Sampler:
    """One request's settings in the form that kernels take, kept up to date as its reply grows.

    `bias` is a table, and so is `counts`: how often the reply has each penalised token, but for those in `recent`. The
    tables seldom change, so a device can keep them. An entry beyond the vocabulary is ignored.
    """

    def __init__(
        self,
        settings: Sampling,
        prompt: list[int],
        vocab: int,
        constraint: Constraint | None = None,
        *,
        bias: Bias | None = None,
        end_ids: Collection[int] = (),
        min_tokens: int = 0,
    ) -> None:
        """`bias` stands for that of the `settings`. `end_ids` are chosen only once the reply has `min_tokens`."""
        self.settings = settings
        self.constraint = constraint
        self.temperature = float(settings.temperature) if settings.temperature >= GREEDY_BELOW else 0.0
        self.top_k = int(settings.top_k) if settings.top_k < vocab else 0
        self.seed = int(settings.seed) % 2**64
        self.packed = self._pack()
        self.penalised = settings.penalised
        self.follows_reply = self.penalised or constraint is not None or min_tokens > 0  # `observe` changes it
        self.must_observe = constraint is not None or min_tokens > 0  # a token, before a device can choose the next
        self.needs_last_token = False  # before the next step is even scheduled, which rules out overlapped steps
        self.allowed = constraint.mask() if constraint else None  # if set, only these tokens may be chosen
        bias = bias or Bias(settings.logit_bias)
        self._tokens_to_minimum, self._later_bias = min_tokens, bias.table
        self.bias = _table_banning(bias, frozenset(end_ids)) if min_tokens else bias.table
        self.counts = _table(dict.fromkeys(prompt, 0)) if settings.repetition_penalty != 1 else b""
        self.recent = b""  # 32-bit tokens

    def _pack(self) -> bytes:
        given = self.settings
        logprobs, cuts = -1 if given.logprobs is None else given.logprobs, (given.top_p, given.min_p)
        penalties = given.repetition_penalty, given.presence_penalty, given.frequency_penalty
        return SETTINGS.pack(self.seed, self.top_k, logprobs, self.temperature, *cuts, *penalties)

    def observe(self, token: int) -> None:
        """Gets ready to choose the token after this one, but for `update_mask`."""
        if self.penalised:
            if len(self.recent) == MAX_RECENT * TOKEN_BYTES:
                self.counts, self.recent = _counted(self.counts, np.frombuffer(self.recent, np.int32)), b""
            self.recent += token.to_bytes(TOKEN_BYTES, "little")
        if self.must_observe:
            if self.constraint:
                self.constraint.consume(token)
            self._tokens_to_minimum -= 1
            if self._tokens_to_minimum == 0:
                self.bias, self.must_observe = self._later_bias, self.constraint is not None

    def update_mask(self) -> None:
        """Asks the constraint what may come next. It is apart from `observe` so that a batch's can be made at once."""
        if self.constraint:
            self.allowed = self.constraint.mask()

    def only_choice(self) -> int | None:
        """The next token, if the mask allows just one."""
        if self.allowed is None or np.count_nonzero(self.allowed) != 1:
            return None
        word = int(self.allowed.argmax())
        bits = int(self.allowed[word])
        return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def after(self, draft: int) -> Self | None:
        """The sampler as it would be had it chosen `draft`. None if it could not have, or could not go on."""
        if not self.follows_reply:
            return self
        word, bit = divmod(draft, 32)
        if self.allowed is not None and not (self.allowed[word] >> bit) & 1:
            return None
        twin = copy.copy(self)
        twin.constraint = self.constraint.copy() if self.constraint else None
        try:
            twin.observe(draft)
            twin.update_mask()
        except TenonError:  # if the token is really chosen, this is raised again
            return None
        return twin

    def for_drafter(self, vocab: int) -> Self:
        """This sampler for a drafter, whose vocabulary may be padded differently. It also reports the probability."""
        twin = copy.copy(self)
        twin.settings = self.settings.with_logprob
        twin.top_k = self.top_k if self.top_k < vocab else 0
        twin.packed = twin._pack()
        if self.allowed is not None and len(self.allowed) != (words := ceil_div(vocab, 32)):
            twin.allowed = np.pad(self.allowed, (0, words))[:words]
        return twin


def _table(values: Mapping[int, float]) -> bytes:
    return np.array(sorted(values.items()), ENTRY).tobytes()


@functools.lru_cache(4)
def _table_banning(bias: Bias, banned: frozenset[int]) -> bytes:
    return _table(bias.shifts | dict.fromkeys(banned, BANNED))


def _counted(counts: bytes, tokens: NDArray[np.int32]) -> bytes:
    """A table of counts, with each of `tokens` counted once more."""
    old = np.frombuffer(counts, ENTRY)
    distinct, index = np.unique(np.concatenate([old["token"], tokens]), return_inverse=True)
    new = np.empty(len(distinct), ENTRY)
    new["token"], new["value"] = distinct, np.bincount(index, np.append(old["value"], np.ones(len(tokens))))
    return new.tobytes()
