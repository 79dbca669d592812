"""A program is a plan's ops, grouped into fused ops. Here is what every kind shares, and the means to make them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.weights import Stack
from tenon.core.ir import ops
from tenon.core.ir.graph import Node, Op, Plan, Value
from tenon.formats.weight import Weight

Operand = Value | Stack  # activations, or a vector that all rows share


@dataclass(eq=False)
class FusedOp(ABC):
    """Some ops of a plan that one kernel can do for a single token. For more tokens it may take several launches."""

    output: Value
    copies: ClassVar[bool] = False  # it computes nothing, so what it reads need be no more exact than its output

    @abstractmethod
    def reads(self) -> Sequence[Value]: ...

    def writes(self) -> Sequence[Value]:
        return [self.output]

    def rounds(self) -> Sequence[Value]:
        """The inputs that this op rounds to 16 bits, and that may therefore be stored like that."""
        return ()

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        """The weights and RoPE frequencies that this op needs in device memory as f32."""
        return ()

    def matrices(self) -> Sequence[Stack]:
        """The weights that this op needs in device memory as packed tiles."""
        return ()


@dataclass
class Program:
    """One pass of a model, as fused ops in their order."""

    fused_ops: list[FusedOp]
    result: Value
    views: dict[Value, tuple[Value, int]]  # values that are the columns of another, from an offset on
    unbounded: set[Weight]  # those whose inputs may be too large for f16
    narrow: set[Value]  # those that a large step stores in 16 bits, though their readers would not round them

    def whole(self, value: Value) -> tuple[Value, int]:
        """The value that a fused op writes, of which `value` is a view, and the column at which that starts."""
        column = 0
        while value in self.views:
            value, offset = self.views[value]
            column += offset
        return value, column

    @cached_property
    def readers(self) -> dict[Value, list[FusedOp]]:
        """The fused ops that read each value, or a view of it."""
        readers: dict[Value, list[FusedOp]] = defaultdict(list)
        for fused in self.fused_ops:
            for value in {self.whole(read)[0] for read in fused.reads()}:
                readers[value].append(fused)
        return readers

    def half_for(self, stack: Stack, usual: Type) -> Type:
        """The 16-bit type of the matmuls with a matrix."""
        return usual if self.unbounded.isdisjoint(stack) else Type.BF16


class Fuser:
    """Goes through a plan from its end, so that each op first gets the chance to take in those that feed it."""

    def __init__(self, plan: Plan, enabled: bool) -> None:
        self.nodes, self.enabled = plan.nodes, enabled
        self.absorbed: set[Node] = set()
        self.maker = {node.output: node for node in plan.nodes}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in plan.nodes:
            for value in () if isinstance(node.op, ops.Positions) else node.inputs:  # which reads no value
                self.users[value].append(node)

    def private(self, value: Value) -> Op | None:
        """The op that makes `value`, if only one op uses it."""
        return self.maker[value].op if self.enabled and value in self.maker and len(self.users[value]) == 1 else None

    def absorb(self, value: Value) -> Value:
        """Takes in the op that makes `value`, and returns that op's first input."""
        self.absorbed.add(self.maker[value])
        return self.maker[value].inputs[0]

    def absorb_norm(self, value: Value, dim: int) -> tuple[Value, ops.RmsNorm | None]:
        """Takes in the norm of each head of `dim` values, if that is what makes `value`."""
        if isinstance(norm := self.private(value), ops.RmsNorm) and norm.weight.columns == dim:
            return self.absorb(value), norm
        return value, None


def matrix_types(programs: Sequence[Program], usual: Type) -> dict[Stack, Type]:
    """The 16-bit type of each matrix. A model's passes share its memory, so this also makes them agree on it."""
    unbounded = {weight for program in programs for weight in program.unbounded}
    for program in programs:
        program.unbounded = unbounded
    return {
        x: program.half_for(x, usual) for program in programs for fused in program.fused_ops for x in fused.matrices()
    }


def norm_weights(*norms: ops.RmsNorm | None) -> list[Stack]:
    return [(norm.weight,) for norm in norms if norm]
