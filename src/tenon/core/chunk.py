"""What the core hands to a back end for one step, and what comes back. Plain lists: the core holds no tensors."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenon.core.sampling import Sampler

NO_TOKEN = -1  # sampled when the logits are not finite
TOKEN_LOGPROB = struct.Struct("<if")
Rows = NDArray[np.float32]


class InputKind(IntEnum):
    """What can come with a token, besides its id."""

    EMBEDS = 0  # a row in place of its embedding, for `ops.input_rows` and `ops.merge_embeds`
    POSITION_IDS = 1  # a position on each axis of M-RoPE, for `ops.rope`
    HOOK_STRENGTHS = 2  # its request's strength for each hook, and then its adapter: see hooks.py and adapters.py


class TokenInput(NamedTuple):
    """One row each for consecutive tokens of a chunk, from the token with the index `first` on."""

    kind: InputKind
    first: int
    rows: Rows


class Checkpoint(NamedTuple):
    """A further state slot, which a step fills as if its chunk had ended at `position`: a page's start inside it."""

    position: int
    state_slot: Sequence[int]


def pending_token(batch_index: int) -> int:
    """Stands for the token that a chunk of the previous step samples, while that is still on the device."""
    return ~batch_index


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A prefill, a piece of a chunked prefill and a decode differ only in length.

    Its lists belong to the scheduler, so a back end may read them only during `launch`.
    """

    tokens: list[int]  # on a back end that overlaps steps, this may be one `pending_token`
    start: int  # the position of the first token
    block_table: list[int]  # the sequence's pages in the KV cache, from position 0 to the chunk's end at least
    num_outputs: int  # how many of its last tokens need a result
    samplers: Sequence[Sampler] = ()  # one for each output; if there are none, the logits are returned

    # For sliding windows and recurrent state:
    window_tables: Sequence[list[int]] = ()  # further block tables. Entries behind the window mean nothing.
    state_slot: Sequence[int] = ()  # pages of conv and recurrent state. At position 0, what they hold means nothing.
    page_copies: Sequence[tuple[int, int]] = ()  # (from, to). All of a step's are made in order, before anything else.
    checkpoints: Sequence[Checkpoint] = ()  # in order. A chunk that has drafts has none.

    # For images, audio and hooks:
    inputs: Sequence[TokenInput] = ()
    bidirectional: Sequence[range] = ()  # positions that attend both ways. Their keys are stored, or in this chunk.

    # For speculative decoding:
    num_drafts: int = 0  # so many positions before its end may be rolled back, and some may precede the chunk
    noise_offset: int = 1  # an output is sampled with the noise of the position so far past its own

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def committed_end(self) -> int:
        """The position up to which the state that it leaves is final."""
        return self.start + len(self.tokens) - self.num_drafts

    def samplers_by_position(self) -> Iterator[tuple[int, Sampler]]:
        """Each sampler, after the position that it samples a token for."""
        return enumerate(self.samplers, self.start + len(self.tokens) - self.num_outputs + self.noise_offset)


@dataclass(frozen=True, slots=True)
class Logprob:
    """A chosen token's log-probability under the model's own distribution, and the likeliest tokens', best first."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


def unpack_logprob(packed: bytes) -> Logprob:
    """Reads TOKEN_LOGPROBs, the chosen token's first. Steps leave them as bytes, which the cycle collector ignores."""
    (token, logprob), *top = TOKEN_LOGPROB.iter_unpack(packed)
    return Logprob(token, logprob, top)


Sample = tuple[int, bytes | None]  # a sampled token, and its packed logprob if the sampler asked for that


@dataclass(slots=True)
class ChunkResult:
    """What a step made of one chunk. Both fields are empty for a chunk with no outputs."""

    samples: Sequence[Sample] = ()  # one for each of the chunk's samplers
    rows: Rows | None = None  # if it has no samplers: the logits, or an encoder's rows, for each output
