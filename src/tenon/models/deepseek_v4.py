"""DeepSeek-V4: several residual streams, attention over a window and over compressed tokens, and many experts.

The tensors keep their published names, but for an MLP's w1, w3 and w2, which are gate_proj, up_proj and down_proj.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tenon.core import ops
from tenon.core.formula import Formula, clip, minimum, sigmoid, silu, softplus, sqrt
from tenon.core.graph import Model, Value
from tenon.core.layout import Paged, State, Tail
from tenon.errors import TenonError
from tenon.formats import fp8, views
from tenon.formats.weight import Weight
from tenon.models import layers, moe, rotary, shapes
from tenon.models.family import Family, join_fp8, renamed
from tenon.models.gguf_spelling import Gguf
from tenon.models.source import Config, Tensors, Weights

Sublayer = Callable[[Value, Value], Value]

# Beside its window, a layer sees nothing more, or a few chosen rows of 4 tokens each (CSA), or all rows of 128 (HCA).
WINDOW, CSA, HCA = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
STRIDES = {WINDOW: 0, CSA: 4, HCA: 128}


def deepseek_v4(config: Config, tensors: Tensors) -> Model:
    vocab, hidden = config.count("vocab_size"), config.count("hidden_size")
    states: list[State] = []

    def block(index: int) -> Callable[[Value, Value, Value], Value]:
        name = f"layers.{index}"
        attention_norm = layers.rms_norm(config, tensors, f"{name}.attn_norm", hidden)
        attention = _attention(config, tensors, f"{name}.attn", _attention_kind(config, index), states)
        mlp_norm = layers.rms_norm(config, tensors, f"{name}.ffn_norm", hidden)
        mlp = _mixture(config, tensors, f"{name}.ffn", _is_hashed(config, index))
        around_attention = _hyper_connection(config, tensors, f"{name}.hc_attn")
        around_mlp = _hyper_connection(config, tensors, f"{name}.hc_ffn")

        def forward(streams: Value, tokens: Value, groups: Value) -> Value:
            streams = around_attention(streams, lambda x: attention(attention_norm(x), groups))
            return around_mlp(streams, lambda x: mlp(mlp_norm(x), tokens))

        return forward

    for unsupported in "tie_word_embeddings", "attention_bias", "mlp_bias":
        config.choice(unsupported, [False], False)
    table, head = tensors.table("embed.weight", vocab, hidden), tensors.table("head.weight", vocab, hidden)
    blocks = [block(index) for index in range(config.count("num_hidden_layers"))]
    every_group = moe.every_expert(config.count("o_groups"))
    count = _stream_count(config)
    merging = _stream_logits(config, tensors, "hc_head", [count])
    norm = layers.rms_norm(config, tensors, "norm", hidden)

    def forward(tokens: Value) -> Value:
        streams, groups = ops.concat(*[ops.embed(tokens, table)] * count), every_group(tokens)
        for layer in blocks:
            streams = layer(streams, tokens, groups)
        streams = ops.take_rows(streams)
        return ops.linear(norm(_merge(config, streams, merging(streams))), head)

    return Model(forward, states, tensors.taken, vocab, config.count("max_position_embeddings"))


def _hyper_connection(config: Config, tensors: Tensors, name: str) -> Callable[[Value, layers.Layer], Value]:
    """mHC (Xie et al., manifold-constrained hyper-connections) takes the place of `x + sublayer(x)`.

    The sublayer reads a weighted sum of the streams, and its output is added to each by a weight of its own. Meanwhile
    the streams are mixed by a matrix whose rows and columns sum to 1, so that depth can neither grow nor shrink them.
    """
    n, rounds, eps = _stream_count(config), config.count("hc_sinkhorn_iters", 20, high=1000), _hc_eps(config)
    logits_of = _stream_logits(config, tensors, name, [n, n, n * n])

    def forward(streams: Value, sublayer: layers.Layer) -> Value:
        logits = logits_of(streams)
        reading = ops.columns(logits, 0, n)
        writing = ops.rowwise(lambda x: 2 * sigmoid(x), ops.columns(logits, n, 2 * n))
        mixing = ops.sinkhorn(ops.columns(logits, 2 * n, logits.width), n, rounds, eps)
        output = sublayer(_merge(config, streams, reading))
        return ops.add(ops.mix(mixing, streams, parts=n, transposed=True), ops.mix(writing, output, parts=1))

    return forward


def _stream_logits(config: Config, tensors: Tensors, name: str, widths: list[int]) -> layers.Layer:
    """From all of a token's streams, logits in parts of the given widths. Each part has one learned scale."""
    width = _stream_count(config) * config.count("hidden_size")
    weight, base = tensors.exact(f"{name}_fn", sum(widths), width), tensors.vector(f"{name}_base", sum(widths))
    scale = Weight.of(f"{name}_scale", np.repeat(tensors.vector(f"{name}_scale", len(widths)).values(), widths))
    norm = _weightless_norm(config, width)
    return lambda streams: ops.rowwise(lambda x, a, b: x * a + b, ops.linear(norm(streams), weight), scale, base)


def _merge(config: Config, streams: Value, logits: Value) -> Value:
    return ops.mix(ops.rowwise(lambda x: sigmoid(x) + _hc_eps(config), logits), streams, parts=logits.width)


def _weightless_norm(config: Config, width: int) -> layers.Layer:
    ones, eps = layers.constant(1, width), config.number("rms_norm_eps", 1e-6, low=0)
    return lambda x: ops.rms_norm(x, ones, eps)


def _attention(config: Config, tensors: Tensors, name: str, kind: str, states: list[State]) -> Sublayer:
    """One row for each token is the key and the value of every head."""
    hidden, rank = config.count("hidden_size"), config.count("q_lora_rank")
    heads = layers.query_heads(config, config.choice("num_key_value_heads", [1], 1))
    dim, groups = config.count("head_dim", high=rotary.MAX_HEAD_DIM), config.count("o_groups")
    if heads * dim % groups:
        raise TenonError(f"The model's {heads} heads cannot form {groups} equal o_groups. Check its config.")
    query_down = layers.linear(tensors, f"{name}.wq_a", hidden, rank)
    latent_norm = layers.rms_norm(config, tensors, f"{name}.q_norm", rank)
    query_up, query_norm = layers.linear(tensors, f"{name}.wq_b", rank, heads * dim), _weightless_norm(config, dim)
    key = layers.linear(tensors, f"{name}.wkv", hidden, dim)
    key_norm = layers.rms_norm(config, tensors, f"{name}.kv_norm", dim)
    sinks = tensors.vector(f"{name}.attn_sink", heads)
    out_down = tensors.matrix(f"{name}.wo_a.weight", groups, config.count("o_lora_rank"), heads * dim // groups)
    out_up = layers.linear(tensors, f"{name}.wo_b", out_down.rows, hidden)

    rope = _rotation(config, tensors, kind, dim)
    rope_back = replace(rope, frequencies=tuple(-frequency for frequency in rope.frequencies))
    window = Paged(1, dim, config.count("sliding_window"), values=False)
    states.append(window)
    compressor = _compressor(config, tensors, f"{name}.compressor", kind, dim, states) if kind != WINDOW else None
    indexer = _indexer(config, tensors, f"{name}.indexer", states) if kind == CSA else None

    def forward(x: Value, group_ids: Value) -> Value:
        latent = latent_norm(query_down(x))
        q = ops.rope(query_norm(query_up(latent)), rope)
        ops.store(window, ops.rope(key_norm(key(x)), rope))
        compressed = compressor(x) if compressor else None
        chosen = indexer(x, latent) if indexer else None
        y = ops.attend(q, window, dim**-0.5, sinks, compressed=compressed, chosen=chosen)
        y = ops.rope(y, rope_back)  # the values were turned as keys; this leaves only their distance from the query
        return out_up(ops.experts(y, group_ids, out_down))  # each group of heads has its own matrix

    return forward


def _compressor(
    config: Config, tensors: Tensors, name: str, kind: str, dim: int, states: list[State]
) -> Callable[[Value], Paged]:
    """Pools each group of tokens into one row of a cache. In CSA a row also draws on the group before its own."""
    stride = config.section("compress_rates").choice(kind, [2, 4, 8, 16, 32, 64, 128], STRIDES[kind])
    hidden, stride, overlap = config.count("hidden_size"), int(stride), kind == CSA
    width = dim * (1 + overlap)
    value = layers.linear(tensors, f"{name}.wkv", hidden, width)
    score = layers.linear(tensors, f"{name}.wgate", hidden, width)
    offsets = tensors.exact(f"{name}.ape", stride, width)
    norm = layers.rms_norm(config, tensors, f"{name}.norm", dim)
    rope = replace(_rotation(config, tensors, kind, dim), stride=stride)
    pending, cache = Tail(2 * width, stride * (1 + overlap) - 1), Paged(1, dim, stride=stride, values=False)
    states += [pending, cache]

    def forward(x: Value) -> Paged:
        pooled = ops.compress(value(x), score(x), pending, offsets, overlap)
        ops.store(cache, ops.rope(norm(pooled), rope))
        return cache

    return forward


def _indexer(config: Config, tensors: Tensors, name: str, states: list[State]) -> Sublayer:
    """A cheap attention, with compressed keys of its own, that chooses the rows for the real one.

    The official code also multiplies the scores by two positive constants, which cannot change their order.
    """
    heads, dim = config.count("index_n_heads"), config.count("index_head_dim", high=rotary.MAX_HEAD_DIM)
    query = layers.linear(tensors, f"{name}.wq_b", config.count("q_lora_rank"), heads * dim)
    shares = tensors.exact(f"{name}.weights_proj.weight", heads, config.count("hidden_size"))
    keys = _compressor(config, tensors, f"{name}.compressor", CSA, dim, states)
    rope, k = _rotation(config, tensors, CSA, dim), config.count("index_topk", high=8192)
    return lambda x, latent: ops.index_topk(ops.rope(query(latent), rope), ops.linear(x, shares), keys(x), k)


def _mixture(config: Config, tensors: Tensors, name: str, is_hashed: bool) -> Sublayer:
    """In the first layers a table gives each token its experts, and the router only weighs them."""
    for key, only in MIXTURE_SETTINGS.items():
        config.choice(key, [only], only)
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    count, limit = config.count("n_routed_experts"), config.number("swiglu_limit", 10)
    k, scale = moe.experts_per_token(config, count), config.number("routed_scaling_factor", 1.5)

    def gating(gate: Formula, up: Formula) -> Formula:
        return silu(minimum(gate, limit)) * clip(up, limit)

    router = tensors.exact(f"{name}.gate.weight", count, hidden)
    if is_hashed:
        table = _expert_table(tensors.exact(f"{name}.gate.tid2eid", config.count("vocab_size"), k), count)
    else:
        bias = tensors.vector(f"{name}.gate.bias", count)  # balances the load: it sways the choice, but not the shares
    routed = moe.experts(tensors, f"{name}.experts", count, hidden, inner, gating)
    shared = layers.gated_mlp(tensors, f"{name}.shared_experts", hidden, inner, gating)

    def forward(x: Value, tokens: Value) -> Value:
        scores = ops.rowwise(lambda logit: sqrt(softplus(logit)), ops.linear(x, router))
        ids = ops.embed(tokens, table) if is_hashed else ops.topk(ops.add(scores, bias), k)
        scores = ops.gather(scores, ids)
        shares = ops.rowwise(lambda score, total: score / (total + 1e-20) * scale, scores, ops.total(scores))
        return ops.add(routed(x, ids, shares), shared(x))

    return forward


MIXTURE_SETTINGS = {
    "hidden_act": "silu", "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "n_shared_experts": 1, "n_group": 1,
}  # fmt: skip


def _expert_table(stored: Weight, count: int) -> Weight:
    """Kernels trust the ids in this table, so they get the very copy that was checked."""
    ids = np.array(stored.values())
    if not np.isin(ids, np.arange(count)).all() or not np.diff(np.sort(ids)).all():
        raise views.unfit(stored, f"must give each token different experts, from 0 to {count - 1}")
    return Weight.of(stored.name, ids)


# Settings. The release and transformers spell those of single layers differently.


def _stream_count(config: Config) -> int:
    return config.count("hc_mult", 4, high=8)


def _hc_eps(config: Config) -> float:
    return config.number("hc_eps", 1e-6)


def _attention_kind(config: Config, layer: int) -> str:
    if "layer_types" in config:
        return str(config.choice_at("layer_types", layer, STRIDES))
    kinds = {stride: kind for kind, stride in STRIDES.items()}
    return kinds[config.choice_at("compress_ratios", layer, kinds)]


def _is_hashed(config: Config, layer: int) -> bool:
    if "mlp_layer_types" in config:
        return bool(config.choice_at("mlp_layer_types", layer, ["hash_moe", "moe"]) == "hash_moe")
    return layer < config.count("num_hash_layers", 3, low=0)


def _rotation(config: Config, tensors: Tensors, kind: str, dim: int) -> ops.Rope:
    """Only the end of a head turns. Layers that compress see far, and have their own base and YaRN."""
    head_dim = config.count("head_dim")
    share = config.number("partial_rotary_factor", config.count("qk_rope_head_dim", 64) / head_dim)
    turning = round(head_dim * share)
    if not 0 < turning <= dim:
        raise TenonError(f"The model's qk_rope_head_dim is {turning}, but a head has {dim} values. Check its config.")
    given = config.section("rope_scaling") if "rope_scaling" in config else config.section("rope_parameters")
    if "main" in given and "compress" in given:
        own = given.section("main" if kind == WINDOW else "compress")
    elif kind == WINDOW:
        own = Config({"rope_theta": config.number("rope_theta", 10000)})
    else:
        theta = config.number("compress_rope_theta", 160000)
        own = Config({"attention_factor": 1.0} | given.settings | {"rope_theta": theta})
    own.choice("partial_rotary_factor", [share], share)
    whole = {"partial_rotary_factor": 1.0}
    rope = rotary.rotation(Config(config.settings | whole | {"rope_scaling": own.settings | whole}), tensors, turning)
    return replace(rope, adjacent=True, before=dim - turning)


# Files.

RENAMES = {
    r"^model\.": "", r"^mtp\.": None,  # the drafter
    r"^embed_tokens\.": "embed.", r"^lm_head\.": "head.", r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.", r"\.scale$": ".weight" + fp8.SCALE_SUFFIX,
    r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj.",
}  # fmt: skip


def _respell(config: Config, weights: Weights) -> Weights:
    """A published matrix has a `scale` beside its `weight`: FP8 in blocks of 128 x 128, or MXFP4 for routed experts."""
    config.choice("expert_dtype", ["fp4", "fp8"], "fp4")
    config.section("quantization_config").choice("moe_quant_algo", ["MXFP4"], "MXFP4")
    weights = renamed(weights, RENAMES)
    for name, codes in list(weights.items()):
        if codes.format == "i8":
            if name + fp8.SCALE_SUFFIX not in weights:
                raise views.unfit(codes, "has no scale beside it")
            weights[name] = views.mxfp4(codes, weights.pop(name + fp8.SCALE_SUFFIX))
    return _reshape(config, moe.stack_experts(join_fp8(config, weights)))


def _reshape(config: Config, weights: Weights) -> Weights:
    """`wo_a` becomes a stack, with a matrix for each group of heads, and the tables of experts become floats."""
    result, groups = dict(weights), config.count("o_groups")
    for name, weight in weights.items():
        if name.endswith(".wo_a.weight") and len(weight.shape) == 2 and weight.rows % groups == 0:
            result[name] = replace(weight, shape=(groups, weight.rows // groups, weight.columns))
        elif name.endswith(".tid2eid"):
            result[name] = _as_floats(weight)
    return result


def _as_floats(ids: Weight) -> Weight:
    if ids.format not in ("i32", "i64"):
        raise views.unfit(ids, "must hold integers of 32 or 64 bits")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return ids.read(start, stop).view(f"int{ids.format[1:]}").astype(np.float32).view(np.uint8)

    return Weight(ids.name, ids.shape, "f32", read)


GGUF_SETTINGS = {
    "attention.q_lora_rank": "q_lora_rank", "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups", "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios", "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads", "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk", "rope.dimension_count": "qk_rope_head_dim",
    "hyper_connection.count": "hc_mult", "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps", "hash_layer_count": "num_hash_layers",
    "expert_count": "n_routed_experts", "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": "norm_topk_prob",
    "expert_gating_func": "expert_gating_func", "nextn_predict_layers": "num_nextn_predict_layers",
    "swiglu_clamp_exp": "swiglu_clamp_exp", "swiglu_clamp_shexp": "swiglu_clamp_shexp",
}  # fmt: skip
GGUF_TENSORS = {
    "attn_norm": "attn_norm", "attn_q_a": "attn.wq_a", "attn_q_a_norm": "attn.q_norm", "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv", "attn_kv_a_norm": "attn.kv_norm", "attn_sinks.weight": "attn.attn_sink",
    "attn_output_a": "attn.wo_a", "attn_output_b": "attn.wo_b",
    "ffn_norm": "ffn_norm", "ffn_gate_inp": "ffn.gate", "exp_probs_b": "ffn.gate",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
}  # fmt: skip
GGUF_RENAMES = {
    r"^blk\.": "layers.", r"^output_hc_": "hc_head_", r"(hc_\w+|_ape)\.weight$": r"\1",
    r"\.indexer\.attn_q_b\.": ".attn.indexer.wq_b.", r"\.indexer\.proj\.": ".attn.indexer.weights_proj.",
    r"\.attn_compressor_": ".attn.compressor.", r"\.indexer_compressor_": ".attn.indexer.compressor.",
    r"\.compressor\.(kv|gate)\.": r".compressor.w\1.",
    r"\.mlp\.experts\.": ".ffn.experts.", r"\.ffn_(gate|up|down)_shexp\.": r".ffn.shared_experts.\1_proj.",
}  # fmt: skip


def _adjust_gguf(config: Config, weights: Weights) -> tuple[Config, Weights]:
    weights = renamed(weights, GGUF_RENAMES | RENAMES)
    config.choice("expert_gating_func", [4], 4)  # sqrtsoftplus
    # If the file holds the drafter, that is its last blocks.
    blocks = config.count("num_hidden_layers")
    first = blocks - config.count("num_nextn_predict_layers", 0, low=0)
    if f"layers.{first}.nextn.eh_proj.weight" in weights:
        numbers = {name: re.match(r"layers\.(\d{1,9})\.", name) for name in weights}
        weights = {name: weights[name] for name, n in numbers.items() if not (n and first <= int(n[1]) < blocks)}
        blocks = first
    # The limit is given for each layer, and for each kind of expert.
    limits = config.settings.get("swiglu_clamp_exp")
    limit = limits[0] if isinstance(limits, list) and limits else config.number("swiglu_clamp_exp")
    for key in "swiglu_clamp_exp", "swiglu_clamp_shexp":
        given = config.settings.get(key, limit)
        if any(other != limit for other in (given[:blocks] if isinstance(given, list) else [given])):
            raise TenonError(f"The model's {key} differs between layers or experts, which Tenon does not support.")
    config = Config(config.settings | {"num_hidden_layers": blocks, "swiglu_limit": limit})
    return config, _reshape(config, weights)


FLASH = {
    "model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096, "max_position_embeddings": 1 << 20,
    "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024,
    "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
}  # fmt: skip


def _random_experts(name: str, shape: tuple[int, ...]) -> Weight:
    """Each token's are an odd step apart, which makes them differ among 256."""
    first, step = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(2, shape[0], 1))
    return Weight.of(name, (first + (step | 1) * np.arange(shape[1])) % 256.0)


FAMILY = Family(
    {"deepseek_v4": deepseek_v4},
    _respell,
    gguf={"deepseek4": Gguf("deepseek_v4", GGUF_SETTINGS, GGUF_TENSORS, _adjust_gguf)},
    shapes={"deepseek-v4-flash-6-layers": FLASH | {"num_hidden_layers": 6}},
    draws={
        r"\.experts\.": shapes.Normal(format="mxfp4"),
        r"shared_experts|wq_[ab]|wo_[ab]|attn\.wkv": shapes.Normal(format="fp8"),
        r"hc_\w+_fn|\.ape": shapes.Normal(format="f32"),
        r"gate\.bias": shapes.Normal(deviation=0.001),
        "tid2eid": _random_experts,
        "embed": shapes.LOUD_EMBEDDING,
    },
)
