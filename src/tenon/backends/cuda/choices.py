"""The fused ops as the tuner names them, and a lowering that follows its choices."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from tenon.backends.cuda.fusion.program import FusedOp
from tenon.backends.cuda.fusion.row_ops import Experts, Matmul
from tenon.backends.cuda.lowering.launches import Lowering
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.backends.cuda.runtime.device import Card, Launch
from tenon.backends.cuda.runtime.kernel import SOURCES, Kernel
from tenon.backends.cuda.runtime.weight_layouts import layout_of
from tenon.backends.cuda.spaces import DENSE_ONLY, FILES, LISTED, QUANTISED_ONLY, SPACES
from tenon.backends.cuda.stateful.attention import Attention
from tenon.backends.tuned import sources
from tenon.backends.tuned.keys import KernelKey, Parameters, Selection, bucket_of, placement_of
from tenon.core.ir.graph import Model


@dataclass(eq=False)
class Choices:
    """The tuner's choices for a CUDA graph. To time a part of a step, the graph can stop after so many `launches`.

    Each fused op of such a graph has launches of its own. Lowering is quicker if it too stops, after so many
    `fused_ops`.
    """

    selection: Selection
    launches: int | None = None
    fused_ops: int | None = None


def hardware(card: Card, fp8_cache: bool) -> str:
    """The GPU, as stored wisdom names it."""
    cache = ", fp8 cache" if fp8_cache else ""
    return f"{card.name}, {card.architecture}, {card.processors} multiprocessors{cache}"


def tuned(tuning: Tuning, parameters: Parameters) -> Tuning:
    values: dict[str, Any] = {name: LISTED[name][x] if name in LISTED else x for name, x in parameters.items()}
    return replace(tuning, **values)


def parameter_of(tuning: Tuning, name: str) -> int:
    """Undoes `tuned`."""
    value = getattr(tuning, name)
    return LISTED[name].index(value) if name in LISTED else int(value)


def graph_key(model: Model) -> KernelKey:
    """The tuner's key for the choices that hold for a whole model. Their effect depends on every kernel's source."""
    matrices = [(weight.format, weight.shape) for weight in model.weights]
    kernel_key = _kernel_key("graph", f"{sum(weight.nbytes for weight in model.weights)} bytes", repr(matrices))
    every_file = tuple(sorted(path.name for path in SOURCES.glob("*.cu*")))
    return replace(kernel_key, source=sources.digest(SOURCES, every_file))


def key_of(fused: FusedOp) -> KernelKey:
    """The tuner's key for a fused op. Layers that are alike share it."""
    family = type(fused).__name__.lower()
    match fused:
        case Matmul() | Experts():
            first, columns = fused.weights[0], fused.weights[0].columns
            rows = sum(weight.shape[-2] for weight in fused.weights)
            shape = f"{first.format} {'x'.join(map(str, [*first.shape[:-2], rows, columns]))}"
            more = fused.parts if isinstance(fused, Matmul) else (fused.ids.width, fused.weighted_sum is None)
            baked = fused.norm is None, fused.formula, fused.source.width, fused.output.outputs_only, more
            return _kernel_key(family, shape, repr(baked), layout_of(first.format).dense)
        case Attention(cache=cache, op=op, qkv=qkv):
            window = f" window {cache.window}" if cache.window else ""
            shape = f"{fused.query_heads}/{cache.heads}x{cache.dim}{window}"
            parts = *qkv.sources, *qkv.norms, qkv.rope, op.sinks, op.compressed, fused.bias, fused.chosen
            return _kernel_key(family, shape, repr([cache.values, int(op.mask), *(part is None for part in parts)]))
    return _kernel_key(family, str(fused.output.width), "")


class TunedLowering(Lowering):
    def __init__(self, target: Target, resident: Resident, bucket: Bucket, choices: Choices) -> None:
        self._choices = choices
        self.calls_of: dict[FusedOp, range] = {}
        super().__init__(
            replace(target, tuning=tuned(target.tuning, placement_of(choices.selection))), resident, bucket
        )

    def launches(self, arena: int) -> list[Launch]:
        return super().launches(arena)[: self._choices.launches]

    def _fuses_launches(self) -> bool:
        return self._choices.launches is None and super()._fuses_launches()

    def _lower(self, fused: FusedOp) -> None:
        if len(self.calls_of) == self._choices.fused_ops:
            return
        selection = self._choices.selection
        usual = self.target
        first = len(self._calls)
        choice = selection.get((key_of(fused), bucket_of(self.bucket.rows))) if selection else None
        if choice:
            self.target = replace(usual, tuning=tuned(usual.tuning, choice.parameters))
        super()._lower(fused)
        self.target = usual
        self.calls_of[fused] = range(first, len(self._calls))
        if not choice or not choice.files:
            return
        for index in self.calls_of[fused]:
            work, grid, arguments = self._calls[index]
            if isinstance(work, Kernel):
                self._calls[index] = _edited(work, tuple(choice.files.items())), grid, arguments


@functools.cache
def _edited(kernel: Kernel, files: tuple[tuple[str, str], ...]) -> Kernel:
    """A kernel with the user's edited files. It is cached, as equal kernels must have one identity."""
    source = sources.with_edits(SOURCES, kernel.source, dict(files))
    return kernel if source == kernel.source else replace(kernel, source=source)


@functools.cache
def _kernel_key(family: str, shape: str, baked: str, dense: bool = True) -> KernelKey:
    own = FILES.get(family, ())
    files = sources.included(SOURCES, "".join(f'#include "{name}"\n' for name in own))
    space = {
        x: parameter
        for x, parameter in SPACES.get(family, {}).items()
        if x not in (QUANTISED_ONLY if dense else DENSE_ONLY)
    }
    defaults = {name: parameter_of(Tuning(), name) for name in space}
    digests = sources.short_digest(f"{baked} {defaults}"), sources.digest(SOURCES, files)
    return KernelKey(family, shape, *digests, tuple(name for name in files if name != "ptx.cuh"), space, defaults)
