"""Embedding tables in the host's pinned memory. A token reads one row, so there they cost next to nothing."""

from collections.abc import Mapping, Sequence

from tenon.backends.cpu.memory import Region
from tenon.backends.cuda.fusion.row_ops import Embed
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.runtime.device import Device, Type
from tenon.backends.cuda.runtime.weights import Stack, stack_bytes, upload_matrices
from tenon.util.log import notice, size_text

LEAST_BYTES = 64 << 20


def move_to_host(
    device: Device, targets: Sequence[Target], types: Mapping[Stack, Type], room: int, threads: int
) -> dict[Stack, int]:
    """Loads the large tables that no matmul shares, and returns the addresses at which kernels read them.

    Each is packed on the GPU, and so must fit in `room`. One that cannot be pinned is left out.
    """
    fused_ops = [fused for target in targets for fused in target.program.fused_ops]
    multiplied = {stack for fused in fused_ops if not isinstance(fused, Embed) for stack in fused.matrices()}
    addresses = {}
    for table in (x for x in types if x not in multiplied and LEAST_BYTES <= stack_bytes(x) <= room):
        memory = Region(stack_bytes(table)).bytes
        if pinned := device.pin(memory):
            [packed] = upload_matrices(device, {table: types[table]}, threads).values()
            device.download(memory, packed)
            device.free(packed)
            addresses[table] = pinned
    if addresses:
        notice(f"The host's memory keeps the embeddings, which take {size_text(sum(map(stack_bytes, addresses)))}.")
    return addresses
