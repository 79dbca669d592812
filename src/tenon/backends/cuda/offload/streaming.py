"""In a long step the GPU runs the whole model, and fetches each of the host's matrices just before its matmul."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cpu.packing import Matrix
from tenon.backends.cuda import planning
from tenon.backends.cuda.choices import Choices, TunedLowering
from tenon.backends.cuda.fusion.program import FusedOp
from tenon.backends.cuda.fusion.row_ops import Experts
from tenon.backends.cuda.lowering.emitter import TensorRef
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.offload.expert_cache import bus_share
from tenon.backends.cuda.offload.host import Host
from tenon.backends.cuda.offload.moving import BLOCK_ROWS, MOVE_BYTES, copy_kernel, repack_kernel
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.backends.cuda.runtime.device import Device, GraphBreak, Type
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.weights import Stack, stack_bytes
from tenon.formats.weight import Weight
from tenon.util.log import notice, size_text
from tenon.util.maths import ceil_div

MARK_THREADS = 1024
STAGING_BYTES = 32 << 20  # of the GPU's memory, through which weights that are not pinned pass


class Streaming:
    """Where the parts of each weight are, and the room in which they come together."""

    def __init__(self, device: Device, host: Host, targets: list[Target], matrices: dict[Stack, int]) -> None:
        self.device = device
        self.host = host
        self.targets = targets
        self.offsets = host.offsets()
        self.pinned = device.pin(host.memory)
        self.staging = 0
        if not self.pinned:
            widest = max(Matrix((x,), host.target).layout.row_bytes(x.columns) for x in self.offsets)
            self.staging = device.allocate(max(STAGING_BYTES, BLOCK_ROWS * widest))
            notice(
                f"The system would not pin {size_text(host.memory.nbytes)} of host memory, as is common under WSL2. "
                "So prefill is slower, and the GPU keeps the same experts throughout."
            )
        self.on_gpu = {x: at + stack_bytes(stack[:i]) for stack, at in matrices.items() for i, x in enumerate(stack)}
        self.stacks = planning.stacks_of(targets) - matrices.keys()
        self.room = device.allocate(max(map(stack_bytes, self.stacks)))
        addresses = {weight: self.pinned + offset for weight, offset in self.offsets.items()}
        for cache in dict.fromkeys(host.caches.values()):
            cache.start(device, addresses, bus_share(device.card, host.threads) if self.pinned else 0)
        host.serve(device)

    def lowering(self, pass_index: int, resident: Resident, bucket: Bucket, choices: Choices) -> TunedLowering:
        return _Lowering(self, pass_index, resident, bucket, choices)


class _Lowering(TunedLowering):
    def __init__(
        self, streaming: Streaming, pass_index: int, resident: Resident, bucket: Bucket, choices: Choices
    ) -> None:
        self._streaming = streaming
        matrices = resident.matrices | dict.fromkeys(streaming.stacks, streaming.room)
        super().__init__(streaming.targets[pass_index], replace(resident, matrices=matrices), bucket, choices)

    def _lower(self, fused: FusedOp) -> None:
        streaming = self._streaming
        for stack in streaming.stacks.intersection(fused.matrices()):
            from_gpu, from_host = self._mark(fused) if isinstance(fused, Experts) else (None, None)
            for index, weight in enumerate(stack):
                address = streaming.room + stack_bytes(stack[:index])
                if kept := streaming.host.gpu_part(weight):
                    self._copy(weight, address, streaming.on_gpu[kept], from_gpu)
                if own := streaming.host.host_part(weight):
                    self._fetch(weight, own, self.half(stack), address, from_host)
            # Under PDL a matmul reads its weights before it waits, so it has to start a new graph.
            self.call(GraphBreak(lambda rows, outputs: None), (1, 1), ())
        super()._lower(fused)

    def _mark(self, fused: Experts) -> tuple[TensorRef, TensorRef]:
        """Emits the moves of the experts that any token has chosen: from the GPU's slots, and from the host."""
        host, weight, ids = self._streaming.host, fused.weights[0], self.tensor(fused.ids)
        kept, cache, experts = host.gpu_part(weight), host.caches.get(weight), weight.shape[0]
        kernel = specialise(
            "moe_mark",
            MARK_THREADS,
            experts=experts,
            kept=kept.shape[0] if kept else 0,
            top_k=fused.ids.width,
            ids_stride=ids.stride,
        )
        moves = self.scratch(MOVE_BYTES * experts), self.scratch(MOVE_BYTES * experts)
        self.call(kernel, (1, 1), (*moves, cache.entries if cache else 0, ids, self.real_rows(fused.ids)))
        return moves

    def _copy(self, weight: Weight, address: int, source: int, moves: TensorRef | None) -> None:
        """Emits the copy of what the GPU has of a weight. One that has no experts may share a stack with the host's."""
        count = weight.shape[0] if moves else 1
        kernel, blocks = copy_kernel(stack_bytes((weight,)) // count)
        self.call(kernel, (blocks, count), (address, source, moves or 0))

    def _fetch(self, weight: Weight, own: Weight, half: Type, address: int, moves: TensorRef | None) -> None:
        """Emits the launches that bring the host's part of a weight to `address`."""
        streaming, matrix = self._streaming, Matrix((own,), self._streaming.host.target)
        kernel, blocks = repack_kernel(matrix, half)
        experts, height = weight.rows // weight.shape[-2], weight.shape[-2]
        first = experts - own.rows // height
        expert_bytes = matrix.size // (experts - first)
        origin = streaming.offsets[own] - first * expert_bytes  # where expert 0 would be

        def repack(panels: int, some: range, row_blocks: range) -> None:
            own_moves = replace(moves, offset=MOVE_BYTES * some.start) if moves else 0
            grid = blocks // count * len(row_blocks), len(some)
            self.call(kernel, grid, (address, panels, own_moves, row_blocks.start))

        count = ceil_div(height, BLOCK_ROWS)
        if streaming.pinned:
            return repack(streaming.pinned + origin, range(first, experts), range(count))
        kept, block_bytes = streaming.host.gpu_part(weight), expert_bytes // count
        for some in _runs(range(kept.shape[0] if kept else 0, experts), STAGING_BYTES // expert_bytes):
            for row_blocks in _runs(range(count), STAGING_BYTES // block_bytes):
                start = some.start * expert_bytes + row_blocks.start * block_bytes
                self._stage(streaming.host.memory[origin + start :][: len(some) * len(row_blocks) * block_bytes])
                repack(streaming.staging - start, some, row_blocks)

    def _stage(self, piece: NDArray[np.uint8]) -> None:
        device, staging = self._streaming.device, self._streaming.staging
        self.call(GraphBreak(lambda rows, outputs: device.upload(staging, piece)), (1, 1), ())


def _runs(whole: range, length: int) -> list[range]:
    return [whole[at : at + max(length, 1)] for at in range(0, len(whole), max(length, 1))]
