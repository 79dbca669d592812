"""What a fused op is lowered with: tensors for activations, addresses of what is resident, and a list of calls."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tenon.backends.cuda.fusion.program import FusedOp, Operand
from tenon.backends.cuda.fusion.row_ops import Experts, Matmul
from tenon.backends.cuda.lowering import fp8_tiling
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.runtime.batch import Bucket, sections_of
from tenon.backends.cuda.runtime.device import Type, Work
from tenon.backends.cuda.runtime.kernel import Constant
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.runtime.weights import Stack
from tenon.backends.passes import Buffer
from tenon.core.ir import ops
from tenon.core.ir.graph import Value
from tenon.formats.quant import fp8
from tenon.util.maths import round_up

if TYPE_CHECKING:
    from tenon.backends.cuda.lowering.row_emitter import RowEmitter

ALIGNMENT = 256
ROW_THREADS = 256
MAX_SMALL_STEP_ROWS = 1024  # in a larger step, the bytes of activations count


@dataclass(frozen=True)
class TensorRef:
    """Where a matrix of activations lies: in a buffer of the arena, or else at a fixed address."""

    buffer: Buffer | None
    offset: int
    type: Type = Type.F32
    stride: int = 0  # in values; 0 for a vector that all rows share
    rows: int = 0  # only of FP8_LINES, whose layout depends on them
    bias: int = 0  # the address of a vector that readers must add to each row: see `StatefulOp.adds_bias`

    def with_scales(self) -> tuple["Argument", "Argument", int]:
        """The arguments for a kernel's `Fp8Rows`."""
        return self, self.from_column(self.rows * self.stride) if self.rows else 0, self.rows

    def from_column(self, column: int) -> "TensorRef":
        return replace(self, offset=self.offset + column * self.type.size, bias=self.bias and self.bias + 4 * column)


Argument = int | TensorRef
Form = tuple[ops.RmsNorm | None, Type]  # in which a matmul takes its source: with this norm, in this type


class Emitter:
    """Collects one bucket's calls.

    A buffer lives from the first call that names it to the last, and holds anything at all before that.
    """

    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        self.target = target
        self.resident = resident
        self.bucket = bucket
        self.sections = sections_of(bucket, target.batch_spec)
        self._calls: list[tuple[Work, tuple[int, int], Sequence[Argument]]] = []
        self._tensors: dict[Value, TensorRef] = {}
        self._inputs: dict[tuple[Value, Form], TensorRef] = {}
        self._types = _stored_types(target, bucket)

    def call(self, work: Work, grid: tuple[int, int], arguments: Sequence[Argument]) -> None:
        self._calls.append((work, grid, arguments))

    def rows(self, value: Value) -> int:
        return self.bucket.outputs if value.outputs_only else self.bucket.rows

    def is_read(self, value: Value) -> bool:
        """Whether anything needs a value in this bucket."""
        program = self.target.program
        return value is program.result or any(self.rows(fused.output) for fused in program.readers[value])

    def only_outputs_read(self, value: Value) -> bool:
        """Whether nothing needs a value's rows but those that have outputs."""
        program = self.target.program
        return value is not program.result and all(fused.output.outputs_only for fused in program.readers[value])

    def section(self, word: int) -> int:
        """The address of a section of the batch's description, given its first word."""
        return self.resident.step + 4 * word

    def real_rows(self, value: Value) -> int:
        """The address of the count of a value's rows that are not padding."""
        return self.section(self.sections.real_outputs if value.outputs_only else self.sections.real_rows)

    def buffer(self, rows: int, width: int, type: Type) -> TensorRef:
        """A new tensor in the arena."""
        if type == Type.FP8_LINES:
            rows = round_up(rows, fp8_tiling.TOKENS)
            return TensorRef(Buffer(rows * (width + 4 * width // fp8.BLOCK)), 0, type, width, rows)
        size = round_up(rows * padded(width) * type.size, ALIGNMENT)
        return TensorRef(Buffer(size), 0, type, padded(width))

    def scratch(self, size: int) -> TensorRef:
        """So many new bytes in the arena. As an operand, they are a vector of f32 that all rows share."""
        return TensorRef(Buffer(round_up(size, ALIGNMENT)), 0)

    def tensor(self, operand: Operand) -> TensorRef:
        """Where a value or a small weight lies. A value gets its buffer when it is first named."""
        if not isinstance(operand, Value):
            return TensorRef(None, self.resident.vectors[operand])
        if operand in self.target.program.views:
            whole, column = self.target.program.views[operand]
            return self.tensor(whole).from_column(column)
        if operand not in self._tensors:
            self._tensors[operand] = self.buffer(self.rows(operand), operand.width, self._types.get(operand, Type.F32))
        return self._tensors[operand]

    def takes_fp8(self, fused: Matmul | Experts) -> bool:
        """Whether a matmul takes its input as FP8_LINES."""
        return fp8_tiling.takes_fp8(self.target.card, self.target.tuning, fused, self.rows(fused.output))

    def output_for_readers(self, value: Value) -> TensorRef:
        """Where a kernel that can round to FP8 writes a value. It does so if that is all that the readers want."""
        readers = self.target.program.readers[value]
        wanted = [isinstance(x, Matmul | Experts) and value in x.rounds() and self.takes_fp8(x) for x in readers]
        if wanted and all(wanted) and value not in self._tensors:
            form = None, Type.FP8_LINES
            return self._inputs.get((value, form)) or self._new_input(value, form)
        return self.tensor(value)

    def _new_input(self, value: Value, form: Form) -> TensorRef:
        self._inputs[value, form] = self.buffer(self.rows(value), value.width, form[1])
        return self._inputs[value, form]

    def bind(self, value: Value, tensor: TensorRef) -> None:
        """Makes a value lie in a tensor that exists already."""
        self._tensors[value] = tensor

    def half(self, stack: Stack) -> Type:
        """The 16-bit type of the matmuls with a matrix."""
        return self.target.program.half_for(stack, self.target.half)

    def norm(self, norm: ops.RmsNorm | None) -> int:
        """The address of a norm's weight, or 0."""
        return self.resident.vectors[norm.weight,] if norm else 0


class StatefulOp(FusedOp):
    """A fused op that looks across tokens, or beyond the device. It lowers itself."""

    @property
    def mapped_buffer(self) -> str | None:
        """The name of the mapped buffer through which this op's output passes, if any."""
        return None

    def adds_bias(self, value: Value) -> bool:
        """Whether this op can add the bias of one of its inputs, which spares a pass after cuBLAS."""
        return False

    @abstractmethod
    def lower(self, emit: "RowEmitter") -> None: ...


def _stored_types(target: Target, bucket: Bucket) -> dict[Value, Type]:
    """The type that each value is stored in: the 16-bit one that all its readers round it to, or else f32."""
    program = target.program
    narrow = program.narrow if bucket.rows > MAX_SMALL_STEP_ROWS and not target.tuning.deterministic else set()
    types = {target.program.result: Type.F32}
    for fused in reversed(program.fused_ops):
        half = program.half_for(next(iter(fused.matrices()), ()), target.half)
        unrounded = types.get(fused.output, Type.F32) if fused.copies else Type.F32
        for value in fused.reads():
            whole = program.whole(value)[0]
            wanted = half if value in fused.rounds() or value in narrow else unrounded
            types[whole] = wanted if types.get(whole, wanted) == wanted else Type.F32
    return types


def norm_constants(norm: ops.RmsNorm | None) -> dict[str, Constant]:
    return {"normed": norm is not None, "eps": float(norm.eps if norm else 0)}
