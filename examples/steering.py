"""Activation steering (Turner et al. 2023): a vector, added at one layer, turns any story towards the sea.

Python at a tap finds the vector. A hook in ops then adds it inside the compiled step, by each request's own strength.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tenon
from tenon import ops

MODEL, TAP = "HuggingFaceTB/SmolLM2-135M-Instruct", "layers.10"
PROMPT = "When I woke up this morning, I"
SEA = [
    "The waves crashed on the beach as the tide came in from the ocean.",
    "Sailors steered the ship across the deep blue sea, past whales and dolphins.",
    "Fish swim among the coral reefs in the warm salt water of the ocean.",
    "The sea was calm, and the boats rocked in the harbour by the shore.",
]
OTHER = [
    "The weather is nice today, so we are going for a walk.",
    "My brother works in a small shop near the station.",
    "I would like a cup of coffee and some bread, please.",
    "The children are playing in the garden behind the house.",
]


def mean_activation(llm, texts):
    """Without each text's first tokens, whose activations are huge whatever they say."""
    rows = []
    llm.generate(texts, max_tokens=1, taps={TAP: lambda tap, x, positions: rows.extend(x[np.array(positions) > 1])})
    return np.mean(rows, axis=0)


with tenon.LLM(MODEL, taps=TAP) as llm:
    vector = ops.constant(mean_activation(llm, SEA) - mean_activation(llm, OTHER))

with tenon.LLM(MODEL, hooks={"sea": {TAP: lambda x: ops.add(x, vector)}}) as llm:

    def story(strength):
        reply = llm.generate(PROMPT, max_tokens=24, temperature=0, hooks={"sea": strength})
        return f"Strength {strength}: {PROMPT + reply.text!r}"

    with ThreadPoolExecutor() as threads:  # the three share a batch
        print(*threads.map(story, [0, 1, 2]), sep="\n")
