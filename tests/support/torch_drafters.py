"""DFlash, DFlash 2, dense DSpark and EAGLE-3 in plain torch, over whole sequences, with random weights."""

import json

import tiny
import torch
from safetensors.torch import save_file

WIDTH, HEADS, KV_HEADS, DIM, INNER, RANK, EPS, THETA = 64, 4, 2, 32, 96, 16, 1e-5, 5e3
LAYER = {
    "hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM,
    "intermediate_size": INNER, "rms_norm_eps": EPS, "rope_theta": THETA, "vocab_size": tiny.VOCAB,
}  # fmt: skip
GEMMA_LAYER = {
    "model_type": "gemma4_unified_text", "global_head_dim": 2 * DIM, "num_global_key_value_heads": 1,
    "attention_k_eq_v": True, "final_logit_softcapping": 2, "hidden_activation": "gelu_pytorch_tanh",
    "enable_moe_block": False, "hidden_size_per_layer_input": 0, "sliding_window": 8, "rope_theta": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": THETA},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10},
    },
}  # fmt: skip
MASK = 7


class Drafter:
    """Makes each tensor when it is first used, so a drafter that has run once knows those of its checkpoint."""

    def __init__(self, target, config):
        self.target, self.config, self.tensors = target, config, {}
        self._generator = torch.Generator().manual_seed(1)

    def save(self, folder):
        list(self.logits([3, 4, 5], [6]))
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: x.detach().clone() for name, x in self.tensors.items()}, folder / "model.safetensors")
        return folder

    def tensor(self, name, *shape, mean=0.0, deviation=0.3):
        if name not in self.tensors:
            self.tensors[name] = mean + deviation * torch.randn(shape, generator=self._generator)
        return self.tensors[name]

    def linear(self, name, x, outputs):
        return x @ self.tensor(f"{name}.weight", outputs, x.shape[-1], deviation=x.shape[-1] ** -0.5).T

    def norm(self, name, x):
        return (
            x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.tensor(f"{name}.weight", x.shape[-1], mean=1)
        )

    def mlp(self, name, x):
        gate, up = (self.linear(f"{name}.mlp.{part}_proj", x, INNER) for part in ("gate", "up"))
        return self.linear(f"{name}.mlp.down_proj", torch.nn.functional.silu(gate) * up, WIDTH)

    def attention(self, name, x, sources, visible, qk_norm):
        """The queries of `x`, which is at the last positions, over the keys of `sources`."""
        name = f"{name}.self_attn"
        q = self.linear(f"{name}.q_proj", x, HEADS * DIM).view(len(x), HEADS, DIM)
        k, v = (self.linear(f"{name}.{part}_proj", sources, KV_HEADS * DIM).view(-1, KV_HEADS, DIM) for part in "kv")
        if qk_norm:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        angles = torch.arange(len(sources))[:, None, None] * THETA ** -(torch.arange(DIM // 2) / (DIM // 2))
        q, k = (torch.complex(*y.chunk(2, -1)) * torch.exp(1j * angles[-len(y) :]) for y in (q, k))
        k, v = (y.repeat_interleave(HEADS // KV_HEADS, 1) for y in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k.conj()).real / DIM**0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return self.linear(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1), WIDTH)

    def finish(self, name, x, attended):
        x = x + attended
        normed = self.norm(f"{name}.post_attention_layernorm", x)
        return x + self.sublayer(f"{name}.mlp_conv", lambda y: self.mlp(name, y), normed)

    def sublayer(self, name, function, x):
        return function(x)

    def inputs_of_layers(self, ids, layers):
        """The target's, side by side, for all but the newest token."""
        states = self.target(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0, :-1] for layer in layers], -1)

    def embed(self, ids):
        return self.target.get_input_embeddings().weight[ids]


class DFlash(Drafter):
    """Its second layer has a window, and so is causal."""

    outputs, rows, first_row, windows, is_causal = (0, 2), 6, 1, (None, 40), None

    def __init__(self, target):
        own = {"mask_token_id": MASK, "target_layer_ids": self.outputs}
        kinds = ["sliding_attention" if window else "full_attention" for window in self.windows]
        config = {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": kinds, "sliding_window": 40}
        super().__init__(target, LAYER | config | self.settings(own))

    def settings(self, own):
        return {"architectures": ["DFlashDraftModel"], "block_size": self.rows, "dflash_config": own}

    def block(self, ids):
        features = self.inputs_of_layers(ids, [layer + 1 for layer in self.outputs])
        context = self.norm("hidden_norm", self.linear("fc", features, WIDTH))
        x = self.embed(ids[-1:] + [MASK] * (self.rows - 1))
        behind = torch.arange(self.rows)[:, None] + len(context) - torch.arange(len(context) + self.rows)
        for index, window in enumerate(self.windows):
            name, is_causal = f"layers.{index}", bool(window) if self.is_causal is None else self.is_causal
            visible = (behind < (window or 10**6)) & ((behind >= 0) | (not is_causal))

            def attention(y, name=name, visible=visible):
                return self.attention(name, y, torch.cat([context, y]), visible, qk_norm=True)

            attended = self.sublayer(f"{name}.attention_conv", attention, self.norm(f"{name}.input_layernorm", x))
            x = self.finish(name, x, attended)
        return self.norm("norm", x)[self.first_row :]

    def logits(self, ids, drafted):
        """Yields the logits of each draft token after `ids`, given the `drafted` before it."""
        for row, before in zip(self.block(ids), [ids[-1], *drafted[:-1]], strict=False):
            yield self.corrected(self.target.lm_head.weight @ row, row, before)

    def corrected(self, logits, row, before):
        return logits


class DFlash2(DFlash):
    windows, is_causal = (40, 40), False

    def settings(self, own):
        own |= {"block_size": self.rows, "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK}
        own |= {"selector_top_k": 5, "output_multiplier": 1.5, "final_logit_softcapping": 6, "input_embedding_scale": 3}
        return {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": own}

    def embed(self, ids):
        return 3 * super().embed(ids)

    def sublayer(self, name, function, x):
        offsets = self.linear(f"{name}.kernel_projection", x, 4 * WIDTH // 16).view(len(x), 2, 2, -1)
        taps = self.tensor(f"{name}.base_kernel", 2, 2, WIDTH, mean=0.3) + offsets.repeat_interleave(16, -1)

        def convolved(y, side):
            return taps[:, side, 0] * y + taps[:, side, 1] * torch.cat([0 * y[:1], y[:-1]])

        return convolved(function(convolved(x, 0)), 1)

    def corrected(self, logits, row, before):
        name, best = "candidate_selector", (6 * torch.tanh(1.5 * logits / 6)).topk(5)
        earlier, later = (self.tensor(f"{name}.{x}_codebook", tiny.VOCAB, RANK) for x in ("predecessor", "successor"))
        scores = best.values + later[best.indices] @ (
            earlier[before] * self.linear(f"{name}.hidden_projection", row, RANK)
        )
        return torch.full_like(logits, -torch.inf).scatter(0, best.indices, scores)


class DSpark(DFlash):
    rows, first_row, windows, rank = 5, 0, (None, None), RANK

    def settings(self, own):
        own |= {"markov_rank": self.rank, "markov_head_type": "vanilla", "enable_confidence_head": self.rank > 0}
        return {
            "architectures": ["Qwen3DSparkModel"],
            "block_size": self.rows,
            "confidence_head_with_markov": True,
        } | own

    def corrected(self, logits, row, before):
        self.tensors |= {"embed_tokens.weight": self.embed(slice(None)), "lm_head.weight": self.target.lm_head.weight}
        if not self.rank:
            return logits
        code = self.tensor("markov_head.markov_w1.weight", tiny.VOCAB, RANK)[before]
        sure = self.linear("confidence_head.proj", torch.cat([row, code]), 1) + self.tensor(
            "confidence_head.proj.bias", 1
        )
        self.confidence = sure.sigmoid().item()
        return logits + self.linear("markov_head.markov_w2", code, tiny.VOCAB)


class DeepSeeksDFlash(DSpark):
    rank = 0


class Eagle3(Drafter):
    """As SpecForge writes it: a small head, and the outputs of layers in an `eagle_config`."""

    layer, inputs, tokens, is_plain, qk_norm = "midlayer", (1, 2, 3), 100, True, False

    def __init__(self, target):
        super().__init__(target, self.settings(LAYER | {"model_type": "llama", "num_hidden_layers": 1}))

    def settings(self, layer):
        own = {"eagle_aux_hidden_state_layer_ids": [index - 1 for index in self.inputs]}
        return layer | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 100, "eagle_config": own}

    def head(self, x):
        logits = self.linear("lm_head", x, self.tokens)
        if self.tokens == tiny.VOCAB:
            return logits
        ids = 3 * torch.arange(self.tokens) + 1
        self.tensors |= {"d2t": ids - torch.arange(self.tokens), "t2d": torch.isin(torch.arange(tiny.VOCAB), ids)}
        return torch.full([tiny.VOCAB], -torch.inf).scatter(0, ids, logits)

    def logits(self, ids, drafted):
        """A feature goes with the token after it."""
        features, name = self.inputs_of_layers(ids, self.inputs), self.layer
        if not self.is_plain:
            parts = self.norm("input_norm", features).split(WIDTH, -1)
            features = torch.cat([self.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)], -1)
        features = self.linear("fc", features, WIDTH)
        for count in range(len(drafted)):
            normed = self.norm(f"{name}.hidden_norm", features)
            both = torch.cat([self.norm(f"{name}.input_layernorm", self.embed(ids[1:] + drafted[:count])), normed], -1)
            attended = self.attention(name, both[-1:], both, torch.tensor(True), self.qk_norm)
            x = self.finish(name, (features if self.is_plain else normed)[-1:], attended)
            yield self.head(self.norm("norm", x)[0])
            features = torch.cat([features, x if self.is_plain else self.norm("norm", x)])


class SpeculatorsEagle31(Eagle3):
    """With every norm, an embedding of its own, and the default layers, which are the inputs of 2, L / 2 and L - 3."""

    layer, inputs, is_plain = "layers.0", (2, 2, 1), False

    def settings(self, layer):
        own = {"speculators_model_type": "eagle3", "norm_before_fc": True, "fc_norm": True, "norm_output": True}
        return own | {"architectures": ["Eagle3Speculator"], "draft_vocab_size": 100, "transformer_layer_config": layer}

    def embed(self, ids):
        return self.tensor("embed_tokens.weight", tiny.VOCAB, WIDTH)[ids]


class DeepSeeksEagle3(Eagle3):
    layer, inputs, tokens, qk_norm = "layers.0", (1, 3), tiny.VOCAB, True

    def settings(self, layer):
        return layer | {"architectures": ["Qwen3Eagle3Model"], "model_type": "qwen3", "target_layer_ids": [0, 2]}


class GemmaLayers:
    """Gemma 4's global layers: one wide head whose keys are its values too, a quarter of it rotated, and more norms."""

    def attention(self, name, x, sources, visible, qk_norm):
        name, dim = f"{name}.self_attn", 2 * DIM
        q = self.norm(f"{name}.q_norm", self.linear(f"{name}.q_proj", x, HEADS * dim).view(len(x), HEADS, dim))
        both = self.linear(f"{name}.k_proj", sources, dim)
        k, v = self.norm(f"{name}.k_norm", both[:, None]), torch.nn.functional.rms_norm(both, [dim], eps=EPS)
        pairs = torch.arange(dim // 2)
        angles = torch.arange(len(sources))[:, None, None] * THETA ** -(2 * pairs / dim) * (pairs < dim // 8)
        q, k = (torch.complex(*y.chunk(2, -1)) * torch.exp(1j * angles[-len(y) :]) for y in (q, k))
        weights = torch.einsum("qhd,kd->hqk", q, k[:, 0].conj()).real.masked_fill(~visible, -torch.inf).softmax(-1)
        return self.linear(f"{name}.o_proj", torch.einsum("hqk,kd->qhd", weights, v).flatten(1), WIDTH)

    def finish(self, name, x, attended):
        x = x + self.norm(f"{name}.post_attention_layernorm", attended)
        y = self.norm(f"{name}.pre_feedforward_layernorm", x)
        gate, up = (self.linear(f"{name}.mlp.{part}_proj", y, INNER) for part in ("gate", "up"))
        y = self.linear(f"{name}.mlp.down_proj", torch.nn.functional.gelu(gate, approximate="tanh") * up, WIDTH)
        return (x + self.norm(f"{name}.post_feedforward_layernorm", y)) * self.tensor(f"{name}.layer_scalar", 1, mean=1)

    def embed(self, ids):
        return WIDTH**0.5 * super().embed(ids)


class GemmaDSpark(GemmaLayers, DSpark):
    def settings(self, own):
        return super().settings(own) | GEMMA_LAYER | {"architectures": ["Gemma4DSparkModel"]}

    def corrected(self, logits, row, before):
        logits = super().corrected(2 * torch.tanh(logits / 2), row, before)
        self.tensors["embed_tokens.weight"] = self.target.get_input_embeddings().weight
        return logits


class GemmaEagle3(GemmaLayers, DeepSeeksEagle3):
    def settings(self, layer):
        return super().settings(layer) | GEMMA_LAYER | {"architectures": ["Gemma4Eagle3Model"]}

    def head(self, x):
        return 2 * torch.tanh(super().head(x) / 2)
