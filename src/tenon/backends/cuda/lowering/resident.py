"""What stays in device memory from step to step, and where. A model's passes share all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tenon.backends.cuda.fusion.program import Program
from tenon.backends.cuda.runtime.device import Device
from tenon.backends.cuda.runtime.fp8_scaling import Scaling
from tenon.backends.cuda.runtime.kv_cache import KVCachePool
from tenon.backends.cuda.runtime.piecewise_graph import MappedBuffer
from tenon.backends.cuda.runtime.sampler import DeviceSampler
from tenon.backends.cuda.runtime.weights import Stack, upload_vector
from tenon.core.ir import ops
from tenon.core.ir.graph import Value


@dataclass
class Resident:
    """The addresses of all that outlasts a step."""

    sampler: DeviceSampler
    pool: KVCachePool
    matrices: dict[Stack, int]
    arrivals: int  # counters, which every kernel leaves at zero
    token_inputs: int  # the embeddings, M-RoPE positions and hook strengths that came with the step's tokens, as f32
    rows: int  # the result of a pass that gives no logits
    mapped_buffers: dict[str, MappedBuffer] = field(default_factory=dict)
    unit_headers: Mapping[Stack, int] = field(default_factory=dict)  # of the bf16 matrices that are packed
    vectors: dict[Stack, int] = field(default_factory=dict)
    frequencies: dict[ops.Rope | None, int] = field(default_factory=dict)
    step: int = 0  # the batch's description
    scalings: dict[Stack, Scaling] = field(default_factory=dict)  # of the FP8 matrices that stay on the device
    small_scales: set[Stack] = field(default_factory=set)  # the MXFP4 experts that have only those

    def scaling(self, stack: Stack) -> Scaling:
        return self.scalings.get(stack, Scaling.BY_GROUP)

    def result(self, value: Value) -> int:
        """The address of a pass's result."""
        return self.sampler.logits if value.outputs_only else self.rows

    def upload_small_weights(self, device: Device, programs: Sequence[Program]) -> None:
        fused_ops = [fused for program in programs for fused in program.fused_ops]
        for item in dict.fromkeys(item for fused in fused_ops for item in fused.small_weights()):
            if item in self.frequencies or item in self.vectors:
                continue
            if isinstance(item, ops.Rope):
                self.frequencies[item] = device.allocate(4 * len(item.frequencies))
                device.upload(self.frequencies[item], np.array(item.frequencies, np.float32))
            else:
                self.vectors[item] = upload_vector(device, item)
