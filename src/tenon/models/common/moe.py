"""Mixtures of experts: a router picks a few MLPs for each token, and their outputs are summed with weights."""

import re
from collections.abc import Callable

import numpy as np

from tenon.core.ir import ops
from tenon.core.ir.formula import sigmoid
from tenon.core.ir.graph import Value
from tenon.errors import TenonError
from tenon.formats import views
from tenon.formats.weight import Weight
from tenon.models.common import layers, shapes
from tenon.models.common.source import Config, Tensors, Weights, put

Mixture = Callable[[Value, Value, Value], Value]  # (x, each row's k experts, the routing weights) -> the weighted sum

# What a GGUF and a shape add for `sigmoid_mixture`, and for shared experts.
SIGMOID_GGUF_SETTINGS = {
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_gating_func": "scoring_func",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
SHARED_GGUF_TENSORS = {
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
}
SIGMOID_GGUF_TENSORS = SHARED_GGUF_TENSORS | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
SIGMOID_INITIALIZERS = {"embed_tokens": shapes.LOUD_EMBEDDING, "e_score": shapes.Normal(deviation=1e-4)}
GGUF_SIGMOID = 2  # as a value of expert_gating_func
# For `renamed`: an MLP's matrices as the original Llama numbers them.
NUMBERED_MATRICES = {r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}


def experts(
    tensors: Tensors,
    name: str,
    count: int,
    hidden: int,
    inner: int,
    gating: layers.Gating = layers.silu_gating,
    biased: bool = False,
) -> Mixture:
    """`count` gated MLPs, of which each row runs those that it is routed to."""

    def projection(part: str, inputs: int, outputs: int) -> Callable[[Value, Value], Value]:
        weight = tensors.matrix(f"{name}.{part}.weight", count, outputs, inputs)
        bias = tensors.exact(f"{name}.{part}.bias", count, outputs) if biased else None
        return lambda x, ids: ops.experts(x, ids, weight, bias)

    gate = projection("gate_proj", hidden, inner)
    up = projection("up_proj", hidden, inner)
    down = projection("down_proj", inner, hidden)

    def forward(x: Value, ids: Value, routing_weights: Value) -> Value:
        outputs = down(layers.tapped_neurons(ops.rowwise(gating, gate(x, ids), up(x, ids)), name), ids)
        return ops.mix(routing_weights, outputs, parts=ids.width)

    return forward


def every_expert(count: int) -> layers.Layer:
    """A layer that gives each token the ids 0 to count - 1, to use all the matrices of a stack."""
    ids = Weight.of(f"ids below {count}", np.arange(count, dtype=np.float32))
    return lambda tokens: ops.rowwise(lambda token, id: 0 * token + id, tokens, ids)


def experts_per_token(config: Config, count: int, key: str = "num_experts_per_tok") -> int:
    k = config.count(key)
    if k > count:
        raise TenonError(f"The model's setting {key} is {k}, but it has only {count} experts. Check its config.")
    return k


def route(logits: Value, k: int, renormalise: bool = True) -> tuple[Value, Value]:
    """The k best experts and their routing weights, from a softmax. Renormalised, it is over those k alone."""
    ids = ops.topk(logits, k)
    if renormalise:
        return ids, ops.softmax(ops.gather(logits, ids))
    return ids, ops.gather(ops.softmax(logits), ids)


def softmax_mixture(config: Config, tensors: Tensors, name: str, renormalise: bool = True) -> layers.Layer:
    """SwiGLU experts behind a plain router, as in every Qwen."""
    config.choice("hidden_act", ["silu", "swish"], "silu")
    hidden, count = config.count("hidden_size"), config.count("num_experts")
    k = experts_per_token(config, count)
    router = tensors.exact(f"{name}.gate.weight", count, hidden)
    mixture = experts(tensors, f"{name}.experts", count, hidden, config.count("moe_intermediate_size"))
    return lambda x: mixture(x, *route(ops.linear(x, router), k, renormalise))


def sigmoid_router(
    config: Config, tensors: Tensors, name: str, count: int, *, biased: bool = True, eps: float = 1e-20
) -> Callable[[Value], tuple[Value, Value]]:
    """DeepSeek-V3's router: x -> each row's k experts, and their routing weights.

    An expert's score is a sigmoid. A bias that balances the load sways the choice, but not the routing weights.
    """
    config.choice("scoring_func", ["sigmoid", GGUF_SIGMOID], "sigmoid")
    router = tensors.exact(f"{name}.weight", count, config.count("hidden_size"))
    bias = tensors.vector(f"{name}.e_score_correction_bias", count) if biased else None
    choose = _grouped_topk(config, count)
    renormalise, scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)

    def forward(x: Value) -> tuple[Value, Value]:
        scores = ops.rowwise(sigmoid, ops.linear(x, router))
        ids = choose(ops.add(scores, bias) if bias else scores)
        scores = ops.gather(scores, ids)
        if renormalise:
            return ids, ops.rowwise(lambda score, total: score / (total + eps) * scale, scores, ops.total(scores))
        return ids, ops.rowwise(lambda score: score * scale, scores)

    return forward


def _grouped_topk(config: Config, count: int) -> layers.Layer:
    """Scores -> the k best experts in the `topk_group` best of `n_group` groups. A group's two best rank it."""
    k, groups = experts_per_token(config, count), config.count("n_group", 1, high=count)
    kept, size = config.count("topk_group", groups, high=groups), count // groups
    if kept == groups:
        return lambda scores: ops.topk(scores, k)
    if count % groups or size < 2 or kept * size < k:
        raise TenonError(
            f"The model's {count} experts cannot form {groups} equal groups, of which {kept} hold a token's {k}. "
            "Check its n_group and topk_group."
        )
    places = Weight.of("places in a group", np.tile(np.arange(size, dtype=np.float32), kept))

    def forward(scores: Value) -> Value:
        best = ops.gather(scores, ops.topk(scores, 2, groups))
        group_scores = ops.add(ops.columns(best, 0, groups), ops.columns(best, groups, 2 * groups))
        candidates = ops.rowwise(lambda group, place: group * size + place, ops.topk(group_scores, kept), places)
        return ops.gather(candidates, ops.topk(ops.gather(scores, candidates), k))

    return forward


def sigmoid_mixture(
    config: Config, tensors: Tensors, name: str, *, biased: bool = True, eps: float = 1e-20
) -> layers.Layer:
    """SwiGLU experts behind a `sigmoid_router`, and `n_shared_experts` that every token takes."""
    config.choice("hidden_act", ["silu", "swish"], "silu")
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    count = config.count("n_routed_experts" if "n_routed_experts" in config else "num_experts")
    router = sigmoid_router(config, tensors, f"{name}.gate", count, biased=biased, eps=eps)
    routed = experts(tensors, f"{name}.experts", count, hidden, inner)
    if not (shared_count := config.count("n_shared_experts", 0, low=0)):
        return lambda x: routed(x, *router(x))
    shared = layers.gated_mlp(tensors, f"{name}.shared_experts", hidden, shared_count * inner, layers.silu_gating)
    return lambda x: ops.add(routed(x, *router(x)), shared(x))


def stack_experts(weights: Weights) -> Weights:
    """Gives `experts.{gate,up,down}_proj.weight`, each [experts, out, in], from either way of storing them.

    One has a tensor for each expert, `experts.7.up_proj.weight`. The other has `experts.down_proj`, and
    `experts.gate_up_proj` with each expert's gate above its up.
    """
    result: Weights = {}
    apart: dict[tuple[str, str], dict[str, Weight]] = {}
    for name, weight in weights.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.+)", name):
            apart.setdefault((match[1], match[3]), {})[match[2]] = weight
        elif match := re.fullmatch(r"(.*\.experts)\.gate_up_proj(\.weight)?", name):
            for part, half in zip(("gate", "up"), views.split(weight, 2), strict=True):
                put(result, f"{match[1]}.{part}_proj.weight", half)
        else:
            put(result, f"{name}.weight" if name.endswith(".experts.down_proj") else name, weight)
    for (prefix, suffix), parts in apart.items():
        numbers = [str(number) for number in range(len(parts))]
        if absent := [number for number in numbers if number not in parts]:
            raise TenonError(
                f"The checkpoint lacks the tensor {prefix:.200}.{absent[0]}.{suffix:.80}. Check that it is complete."
            )
        stack = views.stacked(f"{prefix}.*.{suffix}", [parts[number] for number in numbers])
        put(result, f"{prefix}.{suffix}", stack)
    return result
