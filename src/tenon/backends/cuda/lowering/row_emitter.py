"""Lowers the work between matmuls: fused row-wise ops, element-wise formulas, and the matmuls' normed inputs."""

from collections import defaultdict
from collections.abc import Sequence

from tenon.backends.cuda.fusion.program import FusedOp, Operand
from tenon.backends.cuda.fusion.row_fusion import can_join
from tenon.backends.cuda.fusion.row_ops import IDENTITY, Experts, F32Matmul, FusedRowOps, Matmul, width_of
from tenon.backends.cuda.lowering.bf16x3 import takes_bf16x3
from tenon.backends.cuda.lowering.emitter import ROW_THREADS, Emitter, Form, TensorRef, norm_constants
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.row_code import lower_row_ops
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import Constant, specialise
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Value
from tenon.util.maths import ceil_div

MAX_ADDED_NORMS = 3


class RowEmitter(Emitter):
    """An emitter that fuses each matmul's norm into another kernel.

    For one token, that is the matmul itself. For more, it is the kernel that makes the value to be normed.
    """

    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        super().__init__(target, resident, bucket)
        self._deferred: list[Node] = []  # for the next fused op, which is row-wise too
        self._wanted: dict[Value, list[Form]] = defaultdict(list)  # the norms, narrow ones first
        for fused in target.program.fused_ops:
            if isinstance(fused, Matmul | Experts) and fused.norm and not self.reads_source_itself(fused):
                forms = dict.fromkeys([*self._wanted[fused.source], self._form(fused)])
                self._wanted[fused.source] = sorted(forms, key=lambda form: form[1].size)

    def reads_source_itself(self, fused: Matmul | Experts) -> bool:
        """Whether a matmul's own kernels norm and round its input."""
        rows, tuning = self.rows(fused.output), self.target.tuning
        if isinstance(fused, F32Matmul):
            is_small = rows <= tuning.f32_kernel_tokens or rows * fused.output.width <= tuning.f32_kernel_outputs
            return is_small or takes_bf16x3(self, fused)
        return rows <= (tuning.ungrouped_tokens if isinstance(fused, Experts) else 1)

    def input_of(self, fused: Matmul | Experts) -> tuple[TensorRef, ops.RmsNorm | None]:
        """A matmul's input, and the norm that is left for its kernel to do."""
        value = fused.source
        source = self.tensor(fused.source)
        form = self._form(fused)
        if self.reads_source_itself(fused) or form == (None, source.type):
            return source, fused.norm
        if fused.norm and len(self._missing(value)) > 1:  # a router's and its experts'
            self.row_ops([], [], normed=[value])
        if (value, form) not in self._inputs:
            copy = None if fused.norm else self._new_input(value, form)
            self._row_kernel(value, IDENTITY, [source], [value.width], copy, form)
        return self._inputs[value, form], None

    def row_ops(self, nodes: Sequence[Node], outputs: Sequence[Value], normed: Sequence[Value] = ()) -> None:
        """Emits row-wise ops as one kernel, with the norms that matmuls want of its outputs and of `normed`."""
        tensors = {value: self.output_for_readers(value) for value in outputs}
        nodes, self._deferred = [*self._deferred, *nodes], []
        missing = [(x, form) for x in (*outputs, *normed) for form in self._missing(x)]
        for value, (norm, type) in missing[:MAX_ADDED_NORMS]:
            assert norm
            nodes.append(Node(norm, (value,), Value(value.graph, value.width, value.outputs_only)))
            tensors[nodes[-1].output] = self._new_input(value, (norm, type))
        lower_row_ops(self, nodes, tensors)

    def finish_with_row_ops(self, fused: FusedOp, nodes: list[Node]) -> None:
        """Emits the row-wise ops that make a fused op's output. If only the next such ops read it, it joins those."""
        program = self.target.program
        match program.readers[fused.output]:
            case [FusedRowOps() as reader] if reader is program.fused_ops[program.fused_ops.index(fused) + 1]:
                if can_join(FusedRowOps(fused.output, nodes), reader):
                    self._deferred = nodes
                    return
        self.row_ops(nodes, [fused.output])

    def map(
        self,
        value: Value,
        formula: Formula,
        first: list[TensorRef],
        operands: Sequence[Operand] = (),
        gathered: bool = False,
    ) -> None:
        """Emits an element-wise kernel: `value` is a formula of the tensors `first`, and then of `operands`."""
        tensors = first + [self.tensor(x) for x in operands]
        widths = [value.width] * len(first)
        form = next(iter(self._wanted[value]), (None, self.target.half))
        self._row_kernel(
            value, formula, tensors, [*widths, *map(width_of, operands)], self.tensor(value), form, gathered
        )

    def operands(self, operands: Sequence[Operand], width: int) -> tuple[list[TensorRef], dict[str, Constant]]:
        """The tensors of an epilogue's operands, and the constants of kernels/operands.cuh."""
        tensors = [self.tensor(x) for x in operands]
        return tensors, _operand_constants(tensors, [width_of(x) for x in operands], width)

    def _missing(self, value: Value) -> list[Form]:
        return [form for form in self._wanted[value] if (value, form) not in self._inputs]

    def _form(self, fused: Matmul | Experts) -> Form:
        if self.takes_fp8(fused):
            return fused.norm, Type.FP8_LINES
        return fused.norm, Type.F32 if isinstance(fused, F32Matmul) else self.half(fused.weights)

    def _row_kernel(
        self,
        value: Value,
        formula: Formula,
        operands: list[TensorRef],
        widths: list[int],
        output: TensorRef | None,
        form: Form,
        gathered: bool = False,
    ) -> None:
        norm, normed_type = form
        columns = value.width if norm else 8 * ROW_THREADS  # of a block
        normed = self._new_input(value, form) if norm else None
        kernel = specialise(
            "elementwise",
            ROW_THREADS,
            0,
            formula,
            **_operand_constants(operands, widths, value.width),
            **norm_constants(norm),
            width=value.width,
            columns=columns,
            stride=padded(value.width),
            half=normed_type,
            kept=output is not None,
            output=output.type if output else 0,
            gathered=gathered,
        )
        outputs = [argument for x in (output, normed) for argument in (x.with_scales() if x else (0, 0, 0))]
        arguments = *outputs, self.norm(norm), self.section(self.sections.logits_indices), *operands
        self.call(kernel, (self.rows(value), ceil_div(value.width, columns)), arguments)


def _operand_constants(operands: list[TensorRef], widths: list[int], width: int) -> dict[str, Constant]:
    return {
        "operands": len(operands),
        "operand_types": tuple(x.type for x in operands),
        "operand_strides": tuple(x.stride for x in operands),
        "operand_repeats": tuple(width // own for own in widths),
        "any_repeats": any(own < width for own in widths),
    }
