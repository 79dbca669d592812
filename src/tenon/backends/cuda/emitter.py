"""What a stage is lowered with: places for activations, addresses of what is resident, and a list of calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenon.backends.cuda.batch import Bucket, sections_of
from tenon.backends.cuda.device import Gemm, Type
from tenon.backends.cuda.kernel import Constant, Kernel
from tenon.backends.cuda.layouts import padded
from tenon.backends.cuda.resident import Resident
from tenon.backends.cuda.stages import Operand, Program
from tenon.backends.cuda.target import Target
from tenon.backends.passes import Buffer
from tenon.core import ops
from tenon.core.graph import Value

ALIGNMENT = 256
ROW_THREADS = 256


@dataclass(frozen=True)
class Place:
    """Where a matrix of activations lies: in a buffer of the arena, or else at a fixed address."""

    buffer: Buffer | None
    offset: int
    type: Type = Type.F32
    stride: int = 0  # in values; 0 for a vector that all rows share

    def from_column(self, column: int) -> "Place":
        return replace(self, offset=self.offset + column * self.type.size)


Argument = int | Place


class Emitter:
    """A buffer lives from the first call that names it to the last, and holds anything at all before that."""

    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        self.target, self.resident, self.bucket = target, resident, bucket
        self.sections = sections_of(bucket, target.geometry)
        self._calls: list[tuple[Kernel | Gemm, tuple[int, int], Sequence[Argument]]] = []
        self._places: dict[Value, Place] = {}
        self._halves = _half_values(target.program)

    def call(self, work: Kernel | Gemm, grid: tuple[int, int], arguments: Sequence[Argument]) -> None:
        self._calls.append((work, grid, arguments))

    def rows(self, value: Value) -> int:
        return self.bucket.outputs if value.taken else self.bucket.rows

    def section(self, word: int) -> int:
        return self.resident.step + 4 * word

    def buffer(self, rows: int, width: int, type: Type) -> Place:
        return Place(Buffer(-(-rows * padded(width) * type.size // ALIGNMENT) * ALIGNMENT), 0, type, padded(width))

    def place(self, operand: Operand) -> Place:
        if not isinstance(operand, Value):
            return Place(None, self.resident.vectors[operand])
        if operand in self.target.program.views:
            whole, column = self.target.program.views[operand]
            return self.place(whole).from_column(column)
        if operand not in self._places:
            type = self.target.half if operand in self._halves else Type.F32
            self._places[operand] = self.buffer(self.rows(operand), operand.width, type)
        return self._places[operand]

    def norm(self, norm: ops.RmsNorm | None) -> int:
        return self.resident.vectors[norm.weight,] if norm else 0


def _half_values(program: Program) -> set[Value]:
    """The values that are rounded to 16 bits by whatever reads them, and so may as well be stored like that."""
    rounded: set[Value] = set()
    exact: set[Value] = set()
    for stage in reversed(program.stages):
        passed_on = stage.copies and stage.output not in exact
        for value in stage.reads():
            whole = program.views[value][0] if value in program.views else value
            (rounded if passed_on or value in stage.rounds() else exact).add(whole)
    return rounded - exact


def norm_constants(norm: ops.RmsNorm | None) -> dict[str, Constant]:
    return {"normed": norm is not None, "eps": float(norm.eps if norm else 0)}


def rope_constants(rope: ops.Rope | None) -> dict[str, Constant]:
    magnitude, adjacent = (rope.magnitude, rope.adjacent) if rope else (1, False)
    return {"rotated": rope is not None, "magnitude": float(magnitude), "adjacent": adjacent}
