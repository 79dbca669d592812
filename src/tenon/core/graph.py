"""Tracing: run a model's Python once, and keep the ops that it called as a flat plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tenon.core.layout import State
from tenon.formats.weight import Weight


class Op:
    """What a node does. `ops.py` lists the kinds; each back end gives every kind a meaning."""


@dataclass(eq=False)
class Value:
    """A matrix of activations, [rows, width]. The width is fixed at tracing; only the row count changes by step."""

    graph: Graph = field(repr=False)
    width: int
    taken: bool = False  # after `take_rows`: a row for each token that needs logits, not for each token
    data: NDArray[np.float32] | None = None  # only the reference back end fills this in


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    output: Value


class Graph:
    """Receives the ops that a model calls. This one records them; the reference back end's runs them at once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        self.nodes.append(node)


@dataclass(frozen=True)
class Model:
    """What a family makes of a checkpoint."""

    forward: Callable[[Value], Value]  # the step's token ids -> logits
    states: Sequence[State]
    weights: list[Weight]
    vocab: int
    context: int


@dataclass
class Plan:
    """A model's ops in an order in which they can run. The last node's output is the logits."""

    nodes: list[Node]
    # Set by `backends.passes`: values that are no node's output, but the columns of another value from an offset on.
    views: dict[Value, tuple[Value, int]] = field(default_factory=dict)


def trace(model: Model) -> Plan:
    graph = Graph()
    logits = model.forward(Value(graph, width=1))
    assert logits is graph.nodes[-1].output and logits.taken and logits.width == model.vocab
    return Plan(graph.nodes)
