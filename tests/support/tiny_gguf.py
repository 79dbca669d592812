"""Writes tiny GGUF files with the gguf package, as llama.cpp's converter would. It shares nothing with the loader."""

import itertools
import math
from pathlib import Path

import gguf
import numpy as np

from tenon.formats.quant.affine_blocks import BLOCKS

FLOATS = ["f32", "f16", "bf16"]
FAST = ["f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl",
        "iq4_xs", "mxfp4"]  # fmt: skip
OURS = [format for format in BLOCKS if format not in FAST]  # blocks that GGUF lacks

# Where a block keeps its f16 scale, if not first.
SCALE_AT = {"q2_k": 80, "q3_k": 108, "q6_k": 208, "tq1_0": 52, "tq2_0": 64}
# Formats with a second f16, for the minimum: the multiple of the scale that centres the values.
MINIMUM = {"q4_1": -7.5, "q5_1": -15.5, "q2_k": 1.5, "q4_k": 7.5, "q5_k": 15.5}

VOCAB, HIDDEN, FFN, HEADS, KV_HEADS, HEAD_DIM = 320, 256, 512, 4, 2, 64  # of `write_random`


def kind(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, rows, columns, seed=0):
    """uint8 [rows, row_bytes]. Every code and integer scale is random bits, and float scales take both signs.

    The decoded values have a standard deviation near columns ** -0.5, so a matmul keeps its input's size.
    """
    format, rng, wanted = format.lower(), np.random.default_rng(seed), columns**-0.5
    if format in FLOATS:
        return gguf.quantize(rng.normal(0, wanted, (rows, columns)).astype(np.float32), kind(format)).view(np.uint8)
    if format in OURS:
        return _random_affine(BLOCKS[format], rows * columns, wanted, rng).reshape(rows, -1)
    values, size = gguf.GGML_QUANT_SIZES[kind(format)]
    assert columns % values == 0
    count = rows * columns // values
    blocks = rng.integers(0, 256, (count, size), np.uint8)

    def shortfall():
        return wanted / gguf.dequantize(blocks[:4096], kind(format)).std()

    if format == "mxfp4":  # its scale is one byte, a power of two
        blocks[:, 0] = rng.integers(126, 130, count)
        blocks[:, 0] = blocks[:, 0].astype(int) + round(math.log2(shortfall()))
        return blocks.reshape(rows, -1)
    scales = rng.choice([-1, 1], (count, 1)) * rng.uniform(0.5, 1.5, (count, 1))
    if format in MINIMUM:
        scales = np.hstack([scales, scales * MINIMUM[format] * rng.uniform(0.7, 1.3, (count, 1))])
    set_scales(blocks, format, scales)
    set_scales(blocks, format, scales * shortfall())
    return blocks.reshape(rows, -1)


def _random_affine(block, values, deviation, rng):
    count, levels = values // block.values, 1 << block.bits
    scales = rng.choice([-1, 1], count) * rng.uniform(0.5, 1.5, count) * deviation * 3 / levels
    biases, zero_points = -scales * levels * rng.uniform(0.35, 0.65, count), rng.integers(0, levels, count)
    factors = np.stack([scales, *[biases] * block.has_bias, *[zero_points] * block.has_zero_point], axis=1)
    return block.encode(factors.astype(np.float32), rng.integers(0, levels, (count, block.values), np.uint8))


def set_scales(blocks, format, scales):
    """Writes each block's f16 scale, and its minimum if it has one."""
    halves = scales.astype(np.float16)
    if format == "iq1_m":  # its four nibbles are spread over the last bytes
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    else:
        blocks[:, SCALE_AT.get(format, 0) :][:, : 2 * scales.shape[1]] = halves.view(np.uint8)


def write_random(path, formats, seed=0, tied=False, extra=None):
    """A two-layer llama. Its matrices take `formats` in turn: embedding, q, k, v, o, gate, up, down, ..., LM head."""
    rng, turns = np.random.default_rng(seed), itertools.cycle([formats] if isinstance(formats, str) else formats)
    writer = gguf.GGUFWriter(path, "llama")
    _add_sizes(writer, 2, 1024, HIDDEN, FFN, HEADS, KV_HEADS, 1e-5, 1e4)
    writer.add_vocab_size(VOCAB)
    writer.add_rope_dimension_count(HEAD_DIM)

    def matrix(name, rows, columns):
        format = next(turns)
        writer.add_tensor(
            f"{name}.weight", random_blocks(format, rows, columns, rng.integers(1 << 32)), raw_dtype=kind(format)
        )

    def norm(name):
        writer.add_tensor(f"{name}.weight", rng.normal(1, 0.3, HIDDEN).astype(np.float32))

    matrix("token_embd", VOCAB, HIDDEN)
    for block in "blk.0", "blk.1":
        norm(f"{block}.attn_norm")
        matrix(f"{block}.attn_q", HEADS * HEAD_DIM, HIDDEN)
        matrix(f"{block}.attn_k", KV_HEADS * HEAD_DIM, HIDDEN)
        matrix(f"{block}.attn_v", KV_HEADS * HEAD_DIM, HIDDEN)
        matrix(f"{block}.attn_output", HIDDEN, HEADS * HEAD_DIM)
        norm(f"{block}.ffn_norm")
        matrix(f"{block}.ffn_gate", FFN, HIDDEN)
        matrix(f"{block}.ffn_up", FFN, HIDDEN)
        matrix(f"{block}.ffn_down", HIDDEN, FFN)
    norm("output_norm")
    if not tied:
        matrix("output", VOCAB, HIDDEN)
    return _save(writer, extra)


def write(path, model, format="f32", tensors_per_part=0, extra=None):
    """Saves a transformers model, its matrices in `format`, and returns the path of the first file.

    Like the converter, it drops sliding windows: llama.cpp runs these architectures without them.
    `extra` adds or replaces metadata.
    """
    config, rope = model.config, model.config.rope_parameters
    architecture = "llama" if config.model_type == "mistral" else config.model_type
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    _add_sizes(
        writer, config.num_hidden_layers, config.max_position_embeddings, config.hidden_size, config.intermediate_size,
        heads, kv_heads, config.rms_norm_eps, rope["rope_theta"],
    )  # fmt: skip
    writer.add_eos_token_id(config.eos_token_id)
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    if architecture == "llama":
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(head_dim)
    _add_rope_scaling(writer, rope, head_dim)

    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied LM head is not among them
        values = parameter.detach().float().numpy()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(heads if "q_proj" in name else kv_heads, 2, head_dim // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = kind(format if values.ndim == 2 else "f32")
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored), raw_dtype=stored)
    return _save(writer, extra)


def _add_sizes(writer, layers, context, hidden, ffn, heads, kv_heads, eps, theta):
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(eps)
    writer.add_rope_freq_base(theta)
    writer.add_tokenizer_model("none")


def _add_rope_scaling(writer, rope, head_dim):
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        optional = {
            "attention_factor": writer.add_rope_scaling_yarn_attn_factor,
            "attn_factor": writer.add_rope_scaling_yarn_attn_factor,
            "beta_fast": writer.add_rope_scaling_yarn_beta_fast,
            "beta_slow": writer.add_rope_scaling_yarn_beta_slow,
        }
        for key in optional.keys() & rope.keys():
            optional[key](rope[key])
    if rope["rope_type"] == "llama3":  # a divisor for each pair's frequency
        wavelengths = math.tau * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
        writer.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / rope["factor"] + smooth)).astype(np.float32))


def _save(writer, extra):
    for key, value in (extra or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    first = Path(writer.format_shard_names(writer.path)[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first
