"""The first layers of SmolLM2-135M in Q8_0, as one small file. Real weights have outliers that random ones lack.

The tests build it from the hub. For a machine with no network, build it beforehand and name it in TENON_REAL_WEIGHTS:

    python tests/cuda/real_weights.py FILE.npz
"""

import difflib
import json
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 12  # the last of them makes the model's largest activations
VOCAB = 2048  # the tokens of the text, and then the commonest
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def build(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS, dtype=torch.float32)
    ids = tokenizer.encode(difflib.SequenceMatcher.__doc__ + difflib.Differ.__doc__)[:768]  # English and some code
    kept = list(dict.fromkeys([*ids, *range(VOCAB)]))[:VOCAB]
    arrays = {"ids": np.array([kept.index(token) for token in ids])}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        values = values[kept] if "embed_tokens" in name else values
        arrays[name] = gguf.quantize(values, Q8_0) if values.ndim == 2 else values
    np.savez(path, config=json.dumps({**model.config.to_dict(), "vocab_size": VOCAB}), **arrays)


def load(path):
    """The model for transformers, in f32, and a text's token ids."""
    arrays = np.load(path)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(json.loads(str(arrays["config"])))).eval()
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(gguf.dequantize(arrays[name], Q8_0) if parameter.ndim == 2 else arrays[name])
    return model, arrays["ids"].tolist()


if __name__ == "__main__":
    build(Path(sys.argv[1]))
