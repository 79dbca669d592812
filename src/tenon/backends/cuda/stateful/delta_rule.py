"""The gated delta rule, with the norms of its queries and keys, the formulas of its gates and any epilogue.

delta_step.cu takes short chunks a token at a time. Long ones go 32 tokens at a time through the tensor cores, in
delta_scan.cu, for which delta_solve.cu or delta_solve_channels.cu prepares them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tenon.backends.cuda.fusion.program import Fuser, norm_weights
from tenon.backends.cuda.fusion.row_ops import IDENTITY
from tenon.backends.cuda.lowering.emitter import Argument, StatefulOp
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.batch import RUN_TOKENS
from tenon.backends.cuda.runtime.device import Card, Type
from tenon.backends.cuda.runtime.kernel import Constant, Kernel, function, specialise
from tenon.backends.cuda.runtime.weights import Stack
from tenon.backends.cuda.stateful.epilogue import Epilogue
from tenon.core.ir import ops
from tenon.core.ir.graph import Node, Value
from tenon.core.kv_cache.spec import RecurrentState
from tenon.errors import TenonError
from tenon.util.maths import ceil_div, round_up

MAX_DIM, MAX_DIM_WITH_CHANNEL_DECAYS, MAX_VECTORS = 256, 128, 3
SOLVE_WARPS, SOLVE_MEMBERS, MAX_SCANNERS, MAX_STAGES = 4, 8, 4, 4
# The sizes of a `Square` in kernels/delta_solve.cuh, and of a strip's values in delta_scan.cu.
SQUARE_BYTES, STRIP_VALUES_BYTES = 4 * RUN_TOKENS * (RUN_TOKENS + 4), 4 * RUN_TOKENS * 16
NO_EPILOGUE = Epilogue([], None, IDENTITY, [])


@dataclass(eq=False)
class DeltaRule(StatefulOp):
    inputs: Sequence[Value]  # queries, keys, values, decay and beta, before their norms and formulas
    norms: Sequence[ops.RmsNorm | None]
    gates: Sequence[ops.Rowwise]
    op: ops.DeltaRule
    result: Value  # the output, unless there is an epilogue
    epilogue: Epilogue | None

    def reads(self) -> Sequence[Value]:
        return [*self.inputs, *(self.epilogue.values() if self.epilogue else [])]

    def small_weights(self) -> Sequence[Stack]:
        vectors = [(vector,) for gate in self.gates for vector in gate.vectors]
        return [*norm_weights(*self.norms), *vectors, *(self.epilogue.vectors() if self.epilogue else [])]

    def lower(self, emit: RowEmitter) -> None:
        if self.epilogue and emit.sections.chunked_run_count:  # only delta_step.cu can do it
            type = emit.tensor(self.inputs[2]).type if self.op.state.corrects else Type.F32  # see `recurrent_values`
            emit.bind(self.result, emit.buffer(emit.rows(self.result), self.result.width, type))
            self._emit_rule(emit, self.result, NO_EPILOGUE)
            emit.finish_with_row_ops(self, self.epilogue.nodes)
        else:
            self._emit_rule(emit, self.output, self.epilogue or NO_EPILOGUE)

    def _emit_rule(self, emit: RowEmitter, into: Value, epilogue: Epilogue) -> None:
        state = self.op.state
        pool = emit.resident.pool
        at = emit.sections
        output = emit.tensor(into)
        key_heads = self.inputs[1].width // state.key_dim
        strips = ceil_div(state.value_dim, 16)
        tensors = [emit.tensor(value) for value in self.inputs]
        constants: dict[str, Constant] = {
            "heads": state.parts,
            "key_heads": key_heads,
            "key_dim": state.key_dim,
            "value_dim": state.value_dim,
            "decays": state.decays,
            "corrects": state.corrects,
            "tiled": self.op.round_robin,
            "drafts": pool.layout.max_drafts,
            "output": output.type,
            "stride": output.stride,
            "inputs": tuple(x.type for x in tensors),
            "input_strides": tuple(x.stride for x in tensors),
            "normed": tuple(norm is not None for norm in self.norms),
            "eps": tuple(float(norm.eps if norm else 0) for norm in self.norms),
            "vectors": tuple(len(gate.vectors) for gate in self.gates),
        }
        code = "\n".join(map(function, ("decay_of", "beta_of"), (gate.formula for gate in self.gates)))

        def kernel(name: str, warps: int, shared_bytes: int = 0, **more: Constant) -> Kernel:
            return specialise(name, 32 * warps, shared_bytes, None, code, **constants, **more)

        inputs: list[Argument] = [*tensors, *map(emit.norm, self.norms)]
        for gate in self.gates:
            inputs += [emit.tensor((vector,)) for vector in gate.vectors] + [0] * (MAX_VECTORS - len(gate.vectors))
        runs, leading_runs = emit.section(at.runs), emit.section(at.leading_runs)
        parts = pool.state_parts(state, emit.section(at.block_tables))
        more, operand_constants = emit.operands(epilogue.operands, into.width)
        last = epilogue.norm
        own = operand_constants | {"results_normed": last is not None, "results_eps": float(last.eps if last else 0)}
        step = specialise("delta_step", 32 * strips, 0, epilogue.formula, code, **constants, **own)
        arguments = [output, leading_runs, *parts, *inputs, emit.norm(last), *more]
        emit.call(step, (state.parts, at.leading_run_count), arguments)
        if not (count := at.chunked_run_count):
            return
        heads_bytes, weights_bytes = _run_bytes(state)
        if state.decays == 1:
            group = state.parts // key_heads
            shared_bytes = heads_bytes + min(group, SOLVE_WARPS) * SQUARE_BYTES
            run_heads, blocks = key_heads, key_heads * ceil_div(group, SOLVE_MEMBERS)
            solve = kernel("delta_solve", SOLVE_WARPS, shared_bytes, members=SOLVE_MEMBERS)
        else:
            shared_bytes = 12 * RUN_TOKENS * (round_up(state.key_dim, 32) + 4) + 2 * SOLVE_WARPS * SQUARE_BYTES
            run_heads = blocks = state.parts
            solve = kernel("delta_solve_channels", SOLVE_WARPS, shared_bytes)
        heads = emit.buffer(count * run_heads, heads_bytes // 2, Type.F16)
        weights = emit.buffer(count * state.parts, weights_bytes // 2, Type.F16)
        emit.call(solve, (blocks, count), [heads, weights, runs, *inputs])

        card = emit.target.card
        scanners = _scanners(card, state.parts, strips)
        stage_bytes = heads_bytes + weights_bytes + scanners * STRIP_VALUES_BYTES
        stages = min(card.block_shared_bytes // stage_bytes, MAX_STAGES)
        scan = kernel("delta_scan", 2 * scanners, stages * stage_bytes, stages=stages)
        grid = state.parts * strips // scanners, at.leading_run_count
        emit.call(scan, grid, [output, heads, weights, leading_runs, *parts, *inputs])


def _run_bytes(state: RecurrentState) -> tuple[int, int]:
    """The sizes of `RunHeads` and of `RunWeights`, in kernels/delta.cuh."""
    keys = round_up(state.key_dim, 32)
    rows, decays = (2 * RUN_TOKENS, 2 * RUN_TOKENS) if state.decays == 1 else (3 * RUN_TOKENS, keys)
    return 2 * rows * (keys + 8), 2 * (1 + state.corrects) * RUN_TOKENS * (RUN_TOKENS + 8) + 4 * decays + 16


def _scanners(card: Card, heads: int, strips: int) -> int:
    """The strips of a block of delta_scan.cu: the fewest with which each block has a multiprocessor to itself."""
    counts = [count for count in range(1, MAX_SCANNERS + 1) if strips % count == 0]
    return next((count for count in counts if heads * strips // count <= card.processors), counts[-1])


def fuse(fuser: Fuser, node: Node, op: ops.DeltaRule, epilogue: Epilogue | None = None) -> DeltaRule:
    most = MAX_DIM if op.state.decays == 1 else MAX_DIM_WITH_CHANNEL_DECAYS
    if (dim := max(op.state.key_dim, op.state.value_dim)) > most:
        raise TenonError(
            f"This model has recurrent heads of {dim} values, but the GPU's kernels take at most {most}. "
            "Use device='cpu'."
        )
    (queries, query_norm), (keys, key_norm) = (fuser.absorb_norm(x, op.state.key_dim) for x in node.inputs[:2])
    (decay, decay_gate), (beta, beta_gate) = (_absorb_gate(fuser, x) for x in node.inputs[3:])
    inputs = queries, keys, node.inputs[2], decay, beta
    output = epilogue.nodes[-1].output if epilogue else node.output
    return DeltaRule(output, inputs, (query_norm, key_norm), (decay_gate, beta_gate), op, node.output, epilogue)


def _absorb_gate(fuser: Fuser, value: Value) -> tuple[Value, ops.Rowwise]:
    """Absorbs a gate's formula. That leaves its matmul bare, so that it can be merged with the other projections."""
    if isinstance(op := fuser.private(value), ops.Rowwise) and len(op.vectors) <= MAX_VECTORS:
        widths = [x.width for x in fuser.maker[value].inputs]
        if widths == [value.width] and all(vector.columns == value.width for vector in op.vectors):
            return fuser.absorb(value), op
    return value, ops.Rowwise(IDENTITY, ())
