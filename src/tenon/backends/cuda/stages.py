"""A stage is what one kernel can do for a single token. Here is what every kind shares, and the means to make them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tenon.backends.cuda.weights import Stack
from tenon.core import ops
from tenon.core.graph import Node, Op, Plan, Value

Operand = Value | Stack  # activations, or a vector that all rows share


@dataclass(eq=False)
class Stage(ABC):
    output: Value
    copies: ClassVar[bool] = False  # it computes nothing, so what it reads need be no more exact than its output

    @abstractmethod
    def reads(self) -> Sequence[Value]: ...

    def rounds(self) -> Sequence[Value]:
        """Those of `reads` that it rounds to 16 bits, and that may therefore be stored like that."""
        return ()

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        """What it needs in device memory as f32."""
        return ()

    def matrices(self) -> Sequence[Stack]:
        """What it needs in device memory as packed tiles."""
        return ()


@dataclass
class Program:
    stages: list[Stage]
    views: dict[Value, tuple[Value, int]] = field(default_factory=dict)  # columns of a stage's output, from an offset


class Fuser:
    """Goes through a plan from its end, so that each op first gets the chance to take in those that feed it."""

    def __init__(self, plan: Plan, enabled: bool) -> None:
        self.nodes, self.enabled = plan.nodes, enabled
        self.absorbed: set[Node] = set()
        self.maker = {node.output: node for node in plan.nodes}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in plan.nodes:
            for value in node.inputs:
                self.users[value].append(node)

    def private(self, value: Value) -> Op | None:
        """The op that makes `value`, if only one op uses it."""
        return self.maker[value].op if self.enabled and value in self.maker and len(self.users[value]) == 1 else None

    def absorb(self, value: Value) -> Value:
        """Takes in the op that makes `value`, and returns that op's first input."""
        self.absorbed.add(self.maker[value])
        return self.maker[value].inputs[0]


def norm_weights(*norms: ops.RmsNorm | None) -> list[Stack]:
    return [(norm.weight,) for norm in norms if norm]
