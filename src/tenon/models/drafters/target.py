"""The model that a drafter drafts for: its layers' outputs, its embedding and its LM head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tenon.core.hooks import taps_of
from tenon.core.ir import ops
from tenon.core.ir.formula import tanh
from tenon.core.ir.graph import DraftModule, Forward, Model, Value, draft_passes, trace
from tenon.core.kv_cache.spec import CacheSpec
from tenon.errors import TenonError
from tenon.formats.weight import Weight
from tenon.models.common.layers import Layer
from tenon.models.common.source import Config, Tensors

REMEDY = "Use a drafter that was published for this model."
INTEGER_TYPES = {"i32": "<i4", "i64": "<i8"}
COMPARED_ROWS = 64
LEAST_COPY_COSINE = 0.99  # between a table and the same one in 4 bits


class Target:
    """A model, as a drafter with this `config` and these `tensors` sees it."""

    def __init__(self, model: Model, config: Config, tensors: Tensors) -> None:
        self._model = model
        self._config = config
        self._tensors = tensors
        self._left_out: list[Weight] = []  # of the drafter's
        self._taps = taps_of(model)
        traced = [node.op for node in trace(model).nodes]
        self._embedding = next(op.table for op in traced if isinstance(op, ops.Embed))
        self._head = [op.weights[0] for op in traced if isinstance(op, ops.Linear)][-1]
        self.layers = sum(f"layers.{index}" in self._taps for index in range(len(self._taps)))
        self.vocab, self.width = model.vocab, self._embedding.columns
        stated = {
            "tokens": (config.count("vocab_size"), self.vocab),
            "layers": (config.count("num_target_layers", self.layers), self.layers),
            "channels": (config.count("target_hidden_size", config.count("hidden_size")), self.width),
        }
        for what, (wanted, own) in stated.items():
            if wanted != own:
                raise TenonError(f"The drafter is for a model with {wanted} {what}, but this one has {own}. {REMEDY}")

    def outputs_of(self, layers: Sequence[int]) -> list[str]:
        """The taps at the outputs of some layers. Layer -1 is the embedding."""
        taps = [f"layers.{layer}" if layer >= 0 else "embedding" for layer in layers]
        if not taps or any(self._taps.get(tap) != self.width for tap in taps):
            raise TenonError(
                f"The drafter reads {self.width} channels after each of the layers {list(layers)!s:.80}, which this "
                f"model of {self.layers} layers does not have. {REMEDY}"
            )
        return taps

    def embedding(self, columns: int) -> Layer:
        table = self._table("mtp.embed_tokens.weight", self._embedding, columns)
        if (scale := self._config.number("input_embedding_scale", 1)) == 1:
            return lambda tokens: ops.embed(tokens, table)
        return lambda tokens: ops.rowwise(lambda x: x * scale, ops.embed(tokens, table))

    def head(self, columns: int) -> Layer:
        """The drafter's LM head. It is a large part of what a draft reads, so the model's is rounded for it."""
        head = self._table("mtp.lm_head.weight", self._head, columns)
        head = self._tensors.copy_of(head) if head is self._head else head
        multiplier = self._config.number("output_multiplier", 1)
        cap = self._config.number("final_logit_softcapping", 0, low=0)

        def lm_head(x: Value) -> Value:
            logits = ops.linear(x, head)
            if cap:
                return ops.rowwise(lambda x: cap * tanh(x * (multiplier / cap)), logits)
            return logits if multiplier == 1 else ops.rowwise(lambda x: x * multiplier, logits)

        return lm_head

    def _table(self, name: str, theirs: Weight, columns: int) -> Weight:
        """The drafter's embedding or LM head, or else the model's: most files have none, or only a copy of that."""
        if name not in self._tensors and theirs.columns == columns:
            return theirs
        own = self._tensors.matrix(name, self.vocab, columns)
        if own.shape == theirs.shape:
            ours, others = (x.values(0, min(COMPARED_ROWS, x.rows)).ravel() for x in (own, theirs))
            if ours @ others > LEAST_COPY_COSINE * np.linalg.norm(ours) * np.linalg.norm(others):
                self._left_out.append(own)
                return theirs
        return own

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        """A vector of the drafter's that is read now, and is no weight."""
        self._left_out.append(vector := self._tensors.vector(name, count))
        if vector.format not in INTEGER_TYPES:
            raise TenonError(f"The drafter's tensor {vector.name:.200} must hold integers. Download it again.")
        return np.frombuffer(vector.read(0, 1).tobytes(), INTEGER_TYPES[vector.format]).astype(np.int64)

    def with_drafter(
        self,
        taps: Sequence[str],
        keep_context: Callable[[list[Value], Value], object],
        states: Sequence[CacheSpec],
        passes: dict[str, Forward],
        module: DraftModule,
        max_drafts: int,
    ) -> Model:
        """The model with a draft module. Its every step gives `keep_context` the values at `taps`, and the tokens."""
        model = self._model

        def forward(tokens: Value) -> Value:
            hooked, seen = tokens.graph.at_tap, {}

            def at_tap(name: str, x: Value) -> Value:
                x = hooked(name, x) if hooked else x
                if name in taps:
                    seen[name] = x
                    if len(seen) == len(set(taps)):
                        keep_context([seen[tap] for tap in taps], tokens)
                return x

            tokens.graph.at_tap = at_tap
            logits = model.forward(tokens)
            tokens.graph.at_tap = hooked
            return logits

        return replace(
            model,
            forward=forward,
            states=[*model.states, *states],
            weights=[*model.weights, *(weight for weight in self._tensors.taken if weight not in self._left_out)],
            extra_passes={**model.extra_passes, **draft_passes(passes)},
            draft_module=module,
            max_drafts=max_drafts,
        )
