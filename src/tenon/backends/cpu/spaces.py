"""What the tuner may choose for each family of kernels, which is named after its file.

A parameter is one of the constants that `lowering.py` gives the kernel. Every combination must compile on every
target, read the same operands, and give the same bits.
"""

from tenon.backends.tuned.keys import BATCH, EVERY_STEP, PREFILL, Parameter, Space

MATMUL: Space = {
    "TILE": Parameter((2, 3, 4, 6, 8), (BATCH, PREFILL)),
    "STREAMS": Parameter((1, 2, 4, 8)),
    "PREFETCH_BYTES": Parameter((0, 256, 512, 1024, 2048, 4096, 8192)),
}

SPACES: dict[str, Space] = {
    "linear_float": MATMUL,
    "linear_bf16": MATMUL,
    "linear_int": MATMUL,
    "linear_avx2": MATMUL,
    "linear_amx": MATMUL,
    "attend": {"TILE": Parameter((2, 3, 4, 6)), "WIDE": Parameter((1, 2, 4))},
    # Not a kernel, but what is settled at loading: the threads, as a percentage of the cores, and how all the weights
    # lie in memory. A panel of each kind is so many vectors wide, and bf16 may be packed in 12 bits.
    "weights": {
        "THREAD_PERCENT": Parameter((25, 50, 75, 100, 150, 200), (EVERY_STEP,)),
        "HUGE_PAGES": Parameter((0, 1), (EVERY_STEP,)),
        "PACKS_BF16": Parameter((0, 1), (EVERY_STEP,)),
        "INT_WIDE": Parameter((1, 2), (EVERY_STEP,)),
        "FLOAT_WIDE": Parameter((1, 2, 4), (EVERY_STEP,)),
    },
}
FIXED = {"amx": ("INT_WIDE",)}  # what a target cannot choose
