"""What stays in device memory from step to step, and where."""

from dataclasses import dataclass, field

import numpy as np

from tenon.backends.cuda.device import Device
from tenon.backends.cuda.sampler import DeviceSampler
from tenon.backends.cuda.stages import Program
from tenon.backends.cuda.weights import Stack, upload_vector
from tenon.core import ops
from tenon.core.state import PAGE_TOKENS, Paged


@dataclass
class Resident:
    sampler: DeviceSampler
    matrices: dict[Stack, int]
    arrivals: int  # attention's counters
    counters: int  # for other kernels, which also leave them at zero
    vectors: dict[Stack, int] = field(default_factory=dict)
    frequencies: dict[ops.Rope | None, int] = field(default_factory=dict)
    caches: dict[Paged, int] = field(default_factory=dict)
    step: int = 0  # the step's description
    given: int = 0  # the rows and places that came with its chunks, as f32

    def upload_small_weights(self, device: Device, program: Program) -> None:
        for item in dict.fromkeys(item for stage in program.stages for item in stage.small_weights()):
            if isinstance(item, ops.Rope):
                self.frequencies[item] = device.allocate(4 * len(item.frequencies))
                device.upload(self.frequencies[item], np.array(item.frequencies, np.float32))
            else:
                self.vectors[item] = upload_vector(device, item)


def matrices_of(program: Program) -> list[Stack]:
    """Each once: a tied embedding and head share their memory."""
    return list(dict.fromkeys(stack for stage in program.stages for stack in stage.matrices()))


def head_page_bytes(cache: Paged, fp8: bool) -> int:
    """One head's keys and values in one page. Heads are padded to a multiple of 32."""
    return 2 * PAGE_TOKENS * -(-cache.dim // 32) * 32 * (1 if fp8 else 2)
