"""The fused ops that keep a sequence's last few rows in its conv state (`ConvState`), or read them from there."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenon.backends.cuda.fusion.row_ops import IDENTITY
from tenon.backends.cuda.lowering.emitter import Argument, Emitter, StatefulOp
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.weights import Stack
from tenon.backends.cuda.stateful.epilogue import Epilogue
from tenon.core.ir import ops
from tenon.core.ir.graph import Value
from tenon.core.kv_cache.spec import ConvState
from tenon.util.maths import ceil_div

THREADS = 128
ROWS_IN_FLIGHT = 8


@dataclass(eq=False)
class ShortConv(StatefulOp):
    """A causal depthwise convolution, with its bias and activation, or its gate."""

    source: Value
    op: ops.ShortConv
    epilogue: Epilogue | None = None

    def reads(self) -> Sequence[Value]:
        return [self.source, *(self.epilogue.values() if self.epilogue else [])]

    def small_weights(self) -> Sequence[Stack]:
        return [(self.op.taps,), *(self.epilogue.vectors() if self.epilogue else [])]

    def lower(self, emit: RowEmitter) -> None:
        source = emit.tensor(self.source)
        output = emit.tensor(self.output)
        width = self.output.width
        each = 1 if width % 4 else 4
        ring, parts = _ring_of(emit, self.op.conv_state)
        operands, operand_constants = emit.operands(self.epilogue.operands if self.epilogue else [], width)
        kernel = specialise(
            "short_conv",
            THREADS,
            0,
            self.epilogue.formula if self.epilogue else IDENTITY,
            **operand_constants,
            width=width,
            taps=self.op.taps.rows,
            ring=ring,
            n=each,
            batch=ROWS_IN_FLIGHT if emit.bucket.mixed else 1,
            input=source.type,
            input_stride=source.stride,
            output=output.type,
            stride=output.stride,
        )
        at, blocks = emit.sections, ceil_div(width, each * THREADS)
        tensors = output, source, emit.tensor((self.op.taps,))
        emit.call(kernel, (blocks, at.run_count), [*tensors, emit.section(at.runs), *parts, 0, *operands])
        if emit.bucket.has_long_chunks:
            emit.call(kernel, (blocks, at.leading_run_count), [*tensors, emit.section(at.leading_runs), *parts, 1])


@dataclass(eq=False)
class Compress(StatefulOp):
    """Pools each group of tokens into one row, for compressed attention."""

    inputs: Sequence[Value]  # values, scores
    op: ops.Compress

    def reads(self) -> Sequence[Value]:
        return self.inputs

    def small_weights(self) -> Sequence[Stack]:
        return [(self.op.offsets,)]

    def lower(self, emit: Emitter) -> None:
        op = self.op
        output = emit.tensor(self.output)
        inputs = [emit.tensor(value) for value in self.inputs]
        ring, parts = _ring_of(emit, op.conv_state)
        arguments: list[Argument] = [
            output,
            *inputs,
            emit.tensor((op.offsets,)),
            emit.section(emit.sections.runs),
            *parts,
        ]
        # A long chunk has several runs, which must all have read the conv state before any writes it.
        launches = [(True, False), (False, True)] if emit.bucket.has_long_chunks else [(True, True)]
        for computes, remembers in launches:
            kernel = specialise(
                "compress",
                THREADS,
                dim=self.output.width,
                group=op.offsets.rows,
                overlap=op.overlap,
                ring=ring,
                computes=computes,
                remembers=remembers,
                output=output.type,
                stride=output.stride,
                inputs=tuple(x.type for x in inputs),
                input_strides=tuple(x.stride for x in inputs),
            )
            emit.call(kernel, (ceil_div(self.output.width, THREADS), emit.sections.run_count), arguments)


@dataclass(eq=False)
class Recall(StatefulOp):
    """Gives each token the row that a conv state holds for an earlier position."""

    op: ops.Recall

    def reads(self) -> Sequence[Value]:
        return []

    def lower(self, emit: Emitter) -> None:
        at = emit.sections
        output = emit.tensor(self.output)
        width = self.output.width
        ring, parts = _ring_of(emit, self.op.conv_state)
        kernel = specialise(
            "recall", THREADS, width=width, back=self.op.back, ring=ring, output=output.type, stride=output.stride
        )
        arguments: list[Argument] = [output, emit.section(at.positions), emit.section(at.row_block_tables), *parts]
        emit.call(kernel, (ceil_div(width, THREADS), emit.bucket.rows), arguments)


def _ring_of(emit: Emitter, conv_state: ConvState) -> tuple[int, list[int]]:
    """How many rows a conv state's ring buffer has, and the arguments by which a kernel finds them."""
    pool = emit.resident.pool
    return len(pool.layout.offsets[conv_state]), pool.state_parts(conv_state, emit.section(emit.sections.block_tables))
