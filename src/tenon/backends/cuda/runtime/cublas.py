"""cuBLAS, and for FP8 cuBLASLt. They are column-major, so they are asked for the transpose of a `Gemm`."""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

from tenon.backends.cuda.runtime import libraries
from tenon.backends.cuda.runtime.device import Gemm, Type
from tenon.errors import TenonError

WORKSPACE_BYTES = 32 << 20

# Numbers from cublas_api.h, cublasLt.h and library_types.h.
TYPES = {Type.F32: 0, Type.F16: 2, Type.BF16: 14, Type.FP8_LINES: 28}
AS_IS, TRANSPOSED = 0, 1
SUM_IN_F32 = 68
ANY_ALGORITHM = -1
NO_16_BIT_SUMS = 16
FIRST_OPERAND_TRANSFORM = 3
BATCH_COUNT, BATCH_STRIDE = 5, 6


class Cublas:
    """A handle that queues its work on one stream. `workspace` is the address of WORKSPACE_BYTES."""

    def __init__(self, stream: c_void_p, workspace: int) -> None:
        self._handle, self._stream = c_void_p(), stream
        self._workspace = c_void_p(workspace), c_size_t(WORKSPACE_BYTES)
        _call("cublasCreate_v2", byref(self._handle))
        _call("cublasSetStream_v2", self._handle, stream)
        _call("cublasSetWorkspace_v2", self._handle, *self._workspace)
        _call("cublasSetMathMode", self._handle, NO_16_BIT_SUMS)

    def queue(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        output, matrix, inputs = map(c_void_p, addresses)
        if gemm.half == Type.FP8_LINES:
            return self._queue_fp8(gemm, output, matrix, inputs)
        _call(
            "cublasGemmEx",
            self._handle,
            TRANSPOSED,
            AS_IS,
            gemm.rows,
            gemm.tokens,
            gemm.columns,
            byref(c_float(1)),
            matrix,
            TYPES[gemm.half],
            gemm.matrix_stride,
            inputs,
            TYPES[gemm.half],
            gemm.input_stride,
            byref(c_float(gemm.adds)),
            output,
            TYPES[gemm.output],
            gemm.output_stride,
            SUM_IN_F32,
            ANY_ALGORITHM,
        )

    def close(self) -> None:
        libraries.toolkit("cublas").cublasDestroy_v2(self._handle)

    def _queue_fp8(self, gemm: Gemm, output: c_void_p, matrix: c_void_p, inputs: c_void_p) -> None:
        """cuBLASLt takes a handle of cuBLAS's as its own."""
        with ExitStack() as descriptions:

            def describe(kind: str, *arguments: Any) -> c_void_p:
                description = c_void_p()
                _call(f"cublasLt{kind}Create", byref(description), *arguments)
                descriptions.callback(_call, f"cublasLt{kind}Destroy", description)
                return description

            def layout(type: Type, rows: int, columns: int, stride: int) -> c_void_p:
                made = describe("MatrixLayout", TYPES[type], c_uint64(columns), c_uint64(rows), c_int64(stride))
                for attribute, value in (BATCH_COUNT, c_int(gemm.batch)), (BATCH_STRIDE, c_int64(rows * stride)):
                    _call("cublasLtMatrixLayoutSetAttribute", made, attribute, byref(value), c_size_t(sizeof(value)))
                return made

            matmul = describe("MatmulDesc", SUM_IN_F32, TYPES[Type.F32])
            _call(
                "cublasLtMatmulDescSetAttribute", matmul, FIRST_OPERAND_TRANSFORM, byref(c_int(TRANSPOSED)), c_size_t(4)
            )
            sums = output, layout(gemm.output, gemm.tokens, gemm.rows, gemm.output_stride)
            _call(
                "cublasLtMatmul",
                self._handle,
                matmul,
                byref(c_float(gemm.factor)),
                matrix,
                layout(gemm.half, gemm.rows, gemm.columns, gemm.matrix_stride),
                inputs,
                layout(gemm.half, gemm.tokens, gemm.columns, gemm.input_stride),
                byref(c_float(gemm.adds)),
                *sums,
                *sums,
                None,  # it chooses the algorithm itself
                *self._workspace,
                self._stream,
            )


def _call(function: str, *arguments: Any) -> None:
    library = libraries.toolkit("cublasLt" if function.startswith("cublasLt") else "cublas")
    if status := getattr(library, function)(*arguments):
        raise TenonError(f"{function} failed with status {status}. If the GPU's memory is full, lower cache_bytes.")
