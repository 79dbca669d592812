"""From a model to a target for each of its passes, and the buckets that show every kernel a pass can need."""

from collections.abc import Sequence

from tenon.backends import passes
from tenon.backends.cuda.fusion import patterns
from tenon.backends.cuda.fusion.program import Program
from tenon.backends.cuda.fusion.row_ops import Embed, Matmul
from tenon.backends.cuda.lowering.emitter import StatefulOp
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.batch import LARGE_BATCH, BatchSpec, Bucket
from tenon.backends.cuda.runtime.device import Card, Type
from tenon.backends.cuda.runtime.weight_layouts import layout_of, padded
from tenon.backends.cuda.runtime.weights import Stack, half_type, stack_bytes
from tenon.backends.cuda.stateful.attention import Attention
from tenon.backends.cuda.stateful.dispatch import match_stateful
from tenon.core.chunk import InputKind
from tenon.core.ir import ops
from tenon.core.ir.graph import MAX_DRAFT_ROWS, Model, Plan, trace
from tenon.core.kv_cache.spec import CacheLayout


def plans_of(model: Model) -> list[Plan]:
    """Traces each of a model's passes."""
    plans = [trace(model, name) for name in model.passes]
    for plan in plans:
        passes.select_outputs_early(plan)
    return plans


def targets_of(plans: list[Plan], layout: CacheLayout, card: Card, tuning: Tuning) -> list[Target]:
    """Fuses each plan, and adds what lowering needs to know."""
    programs = [patterns.fuse(plan, match_stateful, tuning.fused) for plan in plans]
    voters = programs[:1] if programs[0].result.outputs_only else programs  # a drafter's passes have no say
    half = half_type(list({x: None for program in voters for fused in program.fused_ops for x in fused.matrices()}))
    return [
        Target(program, card, tuning, _batch_spec(plan, program, layout, card, tuning), half)
        for plan, program in zip(plans, programs, strict=True)
    ]


def stacks_of(targets: Sequence[Target]) -> set[Stack]:
    return {stack for target in targets for fused in target.program.fused_ops for stack in fused.matrices()}


def attentions_of(program: Program) -> list[Attention]:
    return [fused for fused in program.fused_ops if isinstance(fused, Attention)]


def suits_large_steps(plan: Plan) -> bool:
    """Whether a pass ends in logits, and gives none of its rows to a user's code."""
    calls = any(isinstance(node.op, ops.HostCall) and not isinstance(node.op, ops.AllReduce) for node in plan.nodes)
    return plan.nodes[-1].output.outputs_only and not calls


def packable_matrices(targets: list[Target]) -> list[Stack]:
    """The bf16 matrices that small steps read whole, and only through kernels that can unpack them."""
    readers: dict[Stack, set[type]] = {}
    for target in targets:
        for fused in target.program.fused_ops:
            for stack in fused.matrices():
                readers.setdefault(stack, set()).add(type(fused))
    first = targets[0]
    return [
        stack
        for stack, kinds in readers.items()
        if first.tuning.packed_rows
        and kinds - {Embed} == {Matmul}
        and layout_of(stack[0].format).dense
        and first.program.half_for(stack, first.half) == Type.BF16
        and stack_bytes(stack) >= first.tuning.least_packed_bytes
    ]


def mapped_buffer_sizes(targets: list[Target], largest: Bucket) -> dict[str, int]:
    """The most values that each mapped buffer has to hold."""
    sizes: dict[str, int] = {}
    for target in targets:
        for fused in target.program.fused_ops:
            if isinstance(fused, StatefulOp) and (name := fused.mapped_buffer):
                rows = largest.outputs if fused.output.outputs_only else largest.rows
                sizes[name] = max(sizes.get(name, 0), rows * padded(fused.output.width))
    return sizes


def _batch_spec(plan: Plan, program: Program, layout: CacheLayout, card: Card, tuning: Tuning) -> BatchSpec:
    attentions = attentions_of(program)
    long_range = [fused for fused in attentions if not fused.cache.window or fused.op.compressed] or attentions
    blocks = min((fused.blocks_of_a_split(card, tuning) for fused in long_range), default=1)
    given = [(node.op.kind, node.output.width) for node in plan.nodes if isinstance(node.op, ops.InputRows)]
    widths = dict(sorted(given))  # the widest of each kind
    axes = [1 + max(node.op.axes) for node in plan.nodes if isinstance(node.op, ops.Rope) and node.op.axes]
    return BatchSpec(
        tile_tokens=max((fused.tile_block(card, tuning).tokens for fused in attentions), default=128),
        spare_splits=max(card.processors // blocks, 1),
        split_pages=max((_split_pages(fused, tuning) for fused in long_range), default=tuning.split_pages),
        has_full_attention=layout.has_full_attention,
        windows=layout.windows,
        slot_pages=layout.slot_pages,
        drafts=0 if tuning.deterministic else layout.max_drafts,  # then they attend one by one
        has_bidirectional=any(fused.op.mask != ops.Mask.CAUSAL for fused in attentions),
        input_widths=(widths.get(InputKind.EMBEDS, 0), max(axes, default=0), widths.get(InputKind.HOOK_STRENGTHS, 0)),
        gives_logits=program.result.outputs_only,
        stepwise=tuning.deterministic,
    )


def _split_pages(fused: Attention, tuning: Tuning) -> int:
    """The fewest pages that are worth a KV split. Wide heads take theirs one after another, not a warp for each."""
    return tuning.split_pages if fused.suits_a_warp else max(tuning.split_pages // (8 if fused.cache.values else 2), 1)


def edge_buckets(target: Target, most_rows: int, most_outputs: int, more: Sequence[int] = ()) -> list[Bucket]:
    """Buckets that between them use every kernel of a pass. `more` has further row counts to try."""
    edges = sorted({*(count for count in (*target.tuning.edges(), *more) if count <= most_rows), most_outputs})
    counts = [count for count in edges if count <= most_outputs]
    buckets = [Bucket(max(count, 8), 1, mixed=True) for count in edges]
    if target.batch_spec.gives_logits:
        buckets += [Bucket(count, count, mixed=False) for count in counts]
        buckets += [Bucket(most_rows, count, mixed=True) for count in counts]
        buckets += [Bucket(count, count, mixed=True) for count in counts if count == LARGE_BATCH]
    else:
        buckets.append(Bucket(most_rows, most_outputs, mixed=True))
    if target.batch_spec.drafts:
        buckets += [
            Bucket(max(count, 2), count, mixed=True, drafted=True) for count in counts if count <= MAX_DRAFT_ROWS
        ]
    return buckets
