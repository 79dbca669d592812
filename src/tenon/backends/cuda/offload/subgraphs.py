"""Finds the subgraphs of a plan that can be offloaded to the host, and rewrites the plan without them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from tenon.backends.cuda.offload.expert_cache import ExpertCache, LookUpExperts
from tenon.backends.cuda.offload.mailbox import Mailbox, ReceiveFromHost, SendToHost
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.expert_parallel import own_ids, own_routing_weights
from tenon.core.ir import ops
from tenon.core.ir.graph import Graph, Node, Plan, Value, replay
from tenon.formats.weight import Weight

SliceExperts = Callable[[Weight, range], Weight]  # some of the experts of a weight, or their rows of a table


@dataclass(eq=False)
class Subgraph:
    """Some matmuls and the work between them, which the host can run in one go.

    It is a mixture of experts, an MLP, or the projections of one input. None touches the KV cache, which stays on the
    GPU.
    """

    nodes: list[Node]
    outputs: list[Value]
    ids: Value | None = None  # if it is a mixture, whose last node is then the weighted sum

    @property
    def weights(self) -> list[Weight]:
        return [weight for node in self.nodes for weight in weights_of(node)]

    @property
    def inputs(self) -> list[Value]:
        made = {node.output for node in self.nodes}
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs if x not in made))

    @property
    def experts(self) -> int:
        """How many experts this subgraph has, or 0 if every token needs all of its weights."""
        count = self.weights[0].shape[0]
        return count if self.ids and self.ids.width < count else 0

    @property
    def use(self) -> float:
        """The fraction of this subgraph's weights that one token needs."""
        return self.ids.width / self.experts if self.ids and self.experts else 1

    @property
    def routing_weights(self) -> Value:
        return self.nodes[-1].inputs[0]

    @property
    def tables(self) -> list[Weight]:
        """The tables that have a row for each expert."""
        return [x.op.table for x in self.nodes if isinstance(x.op, ops.Embed) and x.inputs[0] is self.ids]

    def call(self, values: dict[Value, Value], experts: range, slice_experts: SliceExperts) -> list[Value]:
        """Traces this subgraph on what stands for its inputs. A mixture's sum has only the terms of `experts`."""
        if self.ids and self.experts:
            ids, weights = values[self.ids], values[self.routing_weights]
            own = {self.ids: own_ids(ids, experts), self.routing_weights: own_routing_weights(weights, ids, experts)}
            values = values | own
        return self.call_routed(values, experts, slice_experts)

    def call_routed(self, values: dict[Value, Value], experts: range, slice_experts: SliceExperts) -> list[Value]:
        """The same, if the ids already count among `experts`."""
        values = {x: values[x] for x in self.inputs}
        for node in self.nodes:
            match op := node.op:
                case ops.Experts([weight]) if self.experts:
                    op = ops.Experts((slice_experts(weight, experts),))
                case ops.Embed(table) if self.experts and node.inputs[0] is self.ids:
                    op = ops.Embed(slice_experts(table, experts))
            values[node.output] = ops.emit(op, *(values[x] for x in node.inputs), width=node.output.width)
        return [values[x] for x in self.outputs]

    def on_host(self, experts: range, slice_experts: SliceExperts) -> Callable[[Value], Value]:
        """A pass from the inputs, which come side by side, to the outputs side by side."""

        def forward(tokens: Value) -> Value:
            rows = ops.input_rows(tokens, sum(x.width for x in self.inputs))
            return _joined(self.call(_parted(rows, self.inputs), experts, slice_experts))

        return forward


def weights_of(node: Node) -> tuple[Weight, ...]:
    return node.op.weights if isinstance(node.op, ops.Linear | ops.Experts) else ()


def subgraphs_in(plan: Plan, movable: Collection[Weight]) -> list[Subgraph]:
    """A plan's subgraphs whose matmuls all have `movable` weights, in the plan's order."""
    maker = {node.output: node for node in plan.nodes}
    readers = Counter(x for node in plan.nodes for x in node.inputs)

    def feeding(value: Value, matmul: type) -> list[Node]:
        """The matmuls that serve `value` alone, and the element-wise ops and biases on their way to it."""
        if readers[value] > 1 or not (node := maker.get(value)):
            return []
        if isinstance(node.op, matmul) and weights_of(node)[0] in movable:
            return [*feeding(node.inputs[0], matmul), node]
        if not isinstance(node.op, ops.Rowwise | ops.Columns):
            return []
        below = [one for x in node.inputs for one in feeding(x, matmul)]
        own = [maker[x] for x in node.inputs if x in maker and readers[x] == 1 and matmul is ops.Experts]
        return [*below, *(one for one in own if isinstance(one.op, ops.Embed)), node] if below else []

    subgraphs: list[Subgraph] = []
    siblings: dict[Value, Subgraph] = {}
    claimed: set[Node] = set()
    for node in reversed(plan.nodes[:-1]):
        if isinstance(node.op, ops.Mix) and len(node.inputs) == 2 and not node.op.transposed:
            nodes = feeding(node.inputs[1], ops.Experts)
            ids = {one.inputs[1] for one in nodes if isinstance(one.op, ops.Experts)}
            if len(ids) == 1 and node.inputs[0].width == node.op.parts == next(iter(ids)).width:
                subgraphs.append(Subgraph([*nodes, node], [node.output], ids.pop()))
        elif isinstance(node.op, ops.Linear) and node.op.weights[0] in movable and node not in claimed:
            if nodes := feeding(source := node.inputs[0], ops.Linear):
                claimed.update(nodes)
                subgraphs.append(Subgraph([*nodes, node], [node.output]))
            elif source in siblings:
                siblings[source].nodes.insert(0, node)
                siblings[source].outputs.insert(0, node.output)
            else:
                subgraphs.append(siblings.setdefault(source, Subgraph([node], [node.output])))
    return subgraphs[::-1]


@dataclass(frozen=True)
class Split:
    """How a subgraph is divided between the GPU and the host."""

    kept: int  # how many of its experts the GPU has
    mailbox: Mailbox
    number: int  # of the host's pass that runs the rest
    cache: ExpertCache | None  # without one, those are the first


def delegate(plan: Plan, subgraphs: Mapping[Subgraph, Split], slice_experts: SliceExperts) -> Plan:
    """The GPU's plan, which leaves all or part of `subgraphs` to the host.

    A subgraph's result is received as late as can be, so that the GPU works meanwhile. One is out at a time.
    """
    tokens, graph = plan.nodes[0].inputs[0], Graph()
    values = {tokens: Value(graph, width=1)}
    subgraph_of = {node: subgraph for subgraph in subgraphs for node in subgraph.nodes}
    out: dict[Subgraph, list[Value]] = {}  # with the inputs of its `ReceiveFromHost`

    def receive() -> None:
        subgraph, inputs = out.popitem()
        width = sum(x.width for x in subgraph.outputs)
        received = ops.emit(ReceiveFromHost(subgraphs[subgraph].mailbox), *inputs, width=width)
        values.update(_parted(received, subgraph.outputs))

    for node in plan.nodes:
        subgraph = subgraph_of.get(node)
        if not subgraph:
            if not all(x in values for x in node.inputs):
                receive()
            replay([node], values)
        elif node is subgraph.nodes[-1 if len(subgraph.outputs) == 1 else 0]:
            if out:
                receive()
            out[subgraph] = _send(subgraph, subgraphs[subgraph], values, slice_experts)
    return Plan(graph.nodes)


def _send(subgraph: Subgraph, split: Split, values: dict[Value, Value], slice_experts: SliceExperts) -> list[Value]:
    """Traces the hand-over, and the GPU's part. Returns the inputs of the `ReceiveFromHost`."""
    inputs = _joined([values[x] for x in subgraph.inputs])
    if not split.cache or not subgraph.ids:
        sent = ops.emit(SendToHost(split.mailbox, split.number), inputs, width=inputs.width)
        return [sent, *(subgraph.call(values, range(split.kept), slice_experts) if split.kept else [])]
    ids, weights, top_k = subgraph.ids, subgraph.routing_weights, subgraph.ids.width
    ids_column = sum(x.width for x in subgraph.inputs[: subgraph.inputs.index(ids)])
    look_up = LookUpExperts(split.cache, ids_column, split.mailbox, split.number)
    routed = ops.emit(look_up, inputs, values[ids], values[weights], width=padded(top_k) + top_k)
    own = {ids: ops.columns(routed, 0, top_k), weights: ops.columns(routed, padded(top_k), routed.width)}
    return [routed, *subgraph.call_routed(values | own, range(split.kept), slice_experts)]


def _joined(parts: list[Value]) -> Value:
    return ops.concat(*parts) if len(parts) > 1 else parts[0]


def _parted(whole: Value, like: list[Value]) -> dict[Value, Value]:
    """Undoes `_joined`: the columns of `whole` that stand for each of `like`."""
    if len(like) == 1:
        return {like[0]: whole}
    parts = {}
    start = 0
    for x in like:
        parts[x] = ops.columns(whole, start, start + x.width)
        start += x.width
    return parts
