"""Chooses the weights that stay in the host's memory.

Experts go first, as a token reads only a few of them, and every layer gives up the same fraction. If that is not
enough, whole MLPs follow from the last layer back, and then attention's projections: each costs a trip to the host.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenon.backends.cuda import planning
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.offload.subgraphs import Subgraph, subgraphs_in, weights_of
from tenon.backends.cuda.runtime.weights import Stack, stack_bytes
from tenon.core.ir import ops
from tenon.core.ir.graph import Plan
from tenon.errors import TenonError
from tenon.formats.weight import Weight
from tenon.util import machine
from tenon.util.log import notice, size_text

SLACK_PARTS = 32  # one such part of the spare memory goes to more KV cache, and to the biases of the experts that stay
HOST_SHARE = 1 / 2  # of the host's free memory, up to which it keeps the GPU's experts as well


@dataclass(frozen=True)
class Placement:
    """Which weights are offloaded to the host's memory."""

    movable: set[Weight]
    kept: dict[Weight, int]  # for each weight that is not all on the GPU: how many of its experts are, or 0
    gpu_bytes: int  # of the matrices there, and of the room in which a long step puts the host's
    summary: str
    cached: float = 0  # the share of the GPU's experts that the host has too, so that others can take their slots


def fit(plans: Sequence[Plan], targets: Sequence[Target], spare: int, kv_cache: int, tables: int) -> Placement | None:
    """The placement with which the matrices and `kv_cache` bytes fit in `spare` bytes. None if nothing is offloaded.

    `tables` bytes of them are in the host's memory already.
    """
    stacks, spare = planning.stacks_of(targets), spare + tables
    if (whole := sum(map(stack_bytes, stacks))) + kv_cache <= spare:
        return None
    if targets[0].card.unified_memory:  # the host's memory is the same memory
        if whole < spare:
            return None
        raise TenonError(
            f"This model needs {size_text(whole + kv_cache - spare)} more memory than it can have, and this GPU has no "
            f"other than the host's. Raise gpu_memory if it is set. {machine.SMALLER_MODEL}"
        )
    placement = choose_placement(plans, stacks, spare - kv_cache - spare // SLACK_PARTS)
    if placement.gpu_bytes + kv_cache > spare:
        if whole < spare:  # then it is the KV cache that has to give way
            return None
        lacking = min(placement.gpu_bytes, whole) + kv_cache - spare
        raise TenonError(
            f"This model needs {size_text(lacking)} more GPU memory than it can have, even with its layers' weights in "
            "the host's memory. Raise gpu_memory, close other programs that use the GPU, give other open LLMs a "
            "cache_bytes, lower the context or cache_bytes, or use device='cpu'."
        )
    if targets[0].tuning.deterministic:
        raise TenonError(
            "This model does not fit the GPU, and with weights in the host's memory the last bits depend on the batch. "
            "Leave deterministic out, use a smaller format (such as quant='q4_k'), or use device='cpu'."
        )
    notice(
        f"The model's matrices take {size_text(whole - tables)}, and the GPU has room for "
        f"{size_text(placement.gpu_bytes - tables)}. The host's memory keeps {placement.summary}."
    )
    return replace(placement, cached=_cached_share(plans, placement))


def _cached_share(plans: Sequence[Plan], placement: Placement) -> float:
    """Ranks have no cache, as each would count on the same free memory."""
    on_gpu = sum(weight.nbytes * kept // weight.shape[0] for weight, kept in placement.kept.items())
    room = HOST_SHARE * machine.free_memory() - (sum(weight.nbytes for weight in placement.kept) - on_gpu)
    is_rank = any(isinstance(node.op, ops.AllReduce) for node in plans[0].nodes)
    return 0 if is_rank or room <= 0 or not on_gpu else min(room / on_gpu, 1)


def choose_placement(plans: Sequence[Plan], stacks: set[Stack], room: int) -> Placement:
    """Offloads the least for the matrices to fit in `room`; or if they never do, all that can go."""
    movable = _movable(plans, {weight for stack in stacks for weight in stack})
    subgraphs = list({tuple(x.weights): x for plan in plans for x in subgraphs_in(plan, movable)}.values())[::-1]
    mixtures = [subgraph for subgraph in subgraphs if subgraph.experts]
    others = sorted(
        (subgraph for subgraph in subgraphs if not subgraph.experts), key=lambda x: -stack_bytes(tuple(x.weights))
    )
    moves = [(subgraph, kept) for subgraph in mixtures for kept in range(subgraph.experts)]
    moves.sort(key=lambda move: -(move[1] + 1) / move[0].experts)
    moves += [(subgraph, 0) for subgraph in others]

    def after(count: int) -> Placement:
        moved = dict(moves[:count])
        kept = {weight: experts for subgraph, experts in moved.items() for weight in subgraph.weights}
        staging = max((stack_bytes(stack) for stack in stacks if not kept.keys().isdisjoint(stack)), default=0)
        on_gpu = sum(stack_bytes((x,)) * kept.get(x, x.shape[0]) // x.shape[0] for stack in stacks for x in stack)
        return Placement(movable, kept, on_gpu + staging, _summary(subgraphs, moved))

    return after(
        bisect_left(range(len(moves)), True, lo=min(len(moves), 1), key=lambda count: after(count).gpu_bytes <= room)
    )


def _movable(plans: Sequence[Plan], packed: set[Weight]) -> set[Weight]:
    """The weights that only subgraphs use. A tied LM head is also a table, and a router is not among the `packed`."""
    tables = {node.op.table for plan in plans for node in plan.nodes if isinstance(node.op, ops.Embed)}
    movable = packed - tables
    while True:
        uses = Counter(weight for plan in plans for node in plan.nodes for weight in weights_of(node))
        uses.subtract(
            weight for plan in plans for subgraph in subgraphs_in(plan, movable) for weight in subgraph.weights
        )
        if movable.isdisjoint(+uses):
            return movable
        movable -= (+uses).keys()


def _summary(subgraphs: list[Subgraph], moved: dict[Subgraph, int]) -> str:
    experts = sum(subgraph.experts - kept for subgraph, kept in moved.items())
    matrices, all_matrices = (sum(len(x.weights) for x in some if not x.experts) for some in (moved, subgraphs))
    parts = []
    if experts:
        parts.append(f"{experts} of {sum(subgraph.experts for subgraph in subgraphs)} experts")
    if matrices:
        parts.append(f"{matrices} of the layers' {all_matrices} dense matrices")
    return " and ".join(parts)
