"""Finds the stacks of MXFP4 experts whose scales are all below 2, which kernels/moe_wgmma.cu decodes faster."""

from collections.abc import Mapping

import numpy as np

from tenon.backends.cuda.runtime.device import Device, Launch
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.weight_layouts import layout_of
from tenon.backends.cuda.runtime.weights import Stack, stack_bytes
from tenon.util.maths import ceil_div

UNIT_BYTES, UNIT_THREADS = layout_of("mxfp4").unit_bytes, 8
LARGE_SCALES = specialise("large_scales", 256, unit_bytes=UNIT_BYTES)


def with_small_scales(device: Device, addresses: Mapping[Stack, int]) -> set[Stack]:
    stacks = [stack for stack in addresses if stack[0].format == "mxfp4" and len(stack[0].shape) == 3]
    if not (stacks and device.card.has_warpgroups):
        return set()
    found = np.ones(len(stacks), np.uint32)
    flags = device.allocate(found.nbytes)
    for index, stack in enumerate(stacks):
        units = stack_bytes(stack) // UNIT_BYTES
        grid = ceil_div(units * UNIT_THREADS, LARGE_SCALES.threads), 1
        device.run(Launch(LARGE_SCALES, grid, (flags + 4 * index, addresses[stack], units)))
    device.download(found, flags)
    device.free(flags)
    return {stack for stack, has_large in zip(stacks, found, strict=True) if not has_large}
