"""Queues a lone request's draft passes behind a step whose results the host has not seen.

The host describes each pass as if that step accepts all its draft tokens, and kernels/stage_draft.cu moves it back by
those that it rejects. The draft tokens stay in `sampled_tokens`, past the step's own outputs. Two drafts take turns
there, since the host reads one while the device makes the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cuda.runtime import batch
from tenon.backends.cuda.runtime.batch import RUN_WORDS, BatchSpec, Bucket, Sections
from tenon.backends.cuda.runtime.device import Device, Fence, Launch
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.piecewise_graph import PiecewiseGraph
from tenon.backends.cuda.runtime.sampler import DRAFT_PLACES, PARAMS, DeviceSampler
from tenon.core.backend import DraftQueue
from tenon.core.chunk import Chunk
from tenon.core.sampling import SETTINGS

STAGE_DRAFT = specialise("stage_draft", 1024)

Prepare = Callable[[Chunk, str], tuple[Bucket, BatchSpec, PiecewiseGraph]]  # for a chunk, and the name of its pass


@dataclass
class _Slot:
    """What the queue keeps of one draft."""

    first: int  # in `sampled_tokens`: the newest token that the model chose, and then the draft tokens
    done: Fence
    staged: list[NDArray[Any]] = field(default_factory=list)  # a description for each pass
    passes: int = 0
    tokens: int = 0


class DeviceDraftQueue(DraftQueue):
    def __init__(self, device: Device, step: int, sampler: DeviceSampler, context: int, prepare: Prepare) -> None:
        """`step` is where the kernels find a batch's description."""
        self._device = device
        self._step = step
        self._sampler = sampler
        self._context = context
        self._prepare = prepare
        self._last, self._own = (_Slot(first, device.fence()) for first in (DRAFT_PLACES, 2 * DRAFT_PLACES))
        self._verified = 0  # draft tokens, in the step before this draft
        self._rejected = device.allocate(4)
        self._position_masks: dict[Sections, int] = {}
        device.load([STAGE_DRAFT])

    def start(self, verified: int) -> int:
        self._last, self._own = self._own, self._last
        self._own.done.wait()  # over long ago, unless a step was interrupted
        self._verified, self._own.passes, self._own.tokens = verified, 0, 0
        return ~self._own.first

    def launch(self, chunk: Chunk, pass_name: str) -> list[int]:
        device, own = self._device, self._own
        bucket, spec, graph = self._prepare(chunk, pass_name)
        at = batch.sections_of(bucket, spec)
        places = range(own.first + 1 + own.tokens, own.first + 1 + own.tokens + chunk.num_outputs)
        wider = replace(spec, windows=tuple(window + DRAFT_PLACES for window in spec.windows)) if spec.windows else spec
        known = replace(chunk, tokens=[0] * len(chunk.tokens))
        words = batch.describe([known], bucket, wider, [], self._sampling_params(chunk, places))
        if own.passes == len(own.staged):
            own.staged.append(device.allocate_host(4 * batch.most_words(bucket, wider, self._context)).view(np.int32))
        staged = own.staged[own.passes]
        staged[: len(words)] = words
        staged[at.tokens : at.tokens + len(chunk.tokens)] = chunk.tokens
        description = self._step, staged.ctypes.data, self._position_mask(at), len(words), at.block_tables
        verified = 0 if own.passes else self._address(self._last.first + 1)
        outcome = self._address(0), verified, self._verified, self._address(own.first), self._rejected
        own.passes += 1
        own.tokens += len(places)
        try:
            device.run(Launch(STAGE_DRAFT, (1, 1), (*description, *outcome)))
            graph.replay(len(chunk.tokens), chunk.num_outputs)
        finally:
            own.done.record()
        return [~place for place in places]

    def read(self, pending: Sequence[int]) -> list[int]:
        tokens = np.empty(len(pending), np.int32)
        self._device.read(tokens, self._address(~pending[0]))
        return [max(token, 0) for token in tokens.tolist()]  # as `token_at` takes a failed sample

    def _address(self, place: int) -> int:
        return self._sampler.sampled_tokens + 4 * place

    def _sampling_params(self, chunk: Chunk, places: range) -> bytes:
        """They have the step's bias and its penalties' counts, which lack the last few tokens.

        Without logprobs a sampler's output is only its token, so it can go straight to its place.
        """
        if not places:
            return b""
        params = self._sampler.last_params[:1].repeat(len(places))
        seed, top_k, _, *others = SETTINGS.unpack(chunk.samplers[0].packed)
        params["settings"], params["pending"] = SETTINGS.pack(seed, top_k, -1, *others), 0
        params["output"], params["row"] = [*map(self._address, places)], range(len(places))
        params["position"] = [position for position, _ in chunk.samplers_by_position()]
        return params.tobytes()

    def _position_mask(self, at: Sections) -> int:
        """The address of a description without block tables, whose words are 1 for positions and otherwise 0."""
        if at not in self._position_masks:
            mask = np.zeros(at.block_tables, np.int32)
            mask[at.sampling_params : at.splits].view(PARAMS)["position"] = 1
            mask[at.splits + 1 : at.tiles : 4] = mask[at.tiles + 2 : at.runs : 4] = 1
            mask[at.runs : at.tokens].reshape(-1, RUN_WORDS)[:, [2, 4, 5, 6]] = 1  # the records of batch.cuh
            mask[at.positions : at.row_block_tables] = mask[at.bidirectional_spans : at.inputs_embeds] = 1
            self._position_masks[at] = self._device.allocate(mask.nbytes)
            self._device.upload(self._position_masks[at], mask)
        return self._position_masks[at]
