"""Two ways to decode that Tenon does not have, as plain functions."""

import re

import numpy as np

import tenon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
rng = np.random.default_rng(0)


def top_n_sigma(tokens, logits, n=1.0, temperature=3.0):
    """A sampler (Tang et al. 2024). It cuts by the logits' own spread, so a high temperature lets no noise in."""
    finite = logits[np.isfinite(logits)]
    kept = np.flatnonzero(logits >= finite.max() - n * finite.std())
    odds = np.exp((logits[kept] - finite.max()) / temperature, dtype=np.float64)
    return rng.choice(kept, p=odds / odds.sum())


def no_repeats(tokens, logits, n=3):
    """A logit processor. It rules out any token that would repeat a run of n."""
    for start in range(len(tokens) - n + 1):
        if tokens[start : start + n - 1] == tokens[1 - n :]:
            logits[tokens[start + n - 1]] = -np.inf


def show(label, reply):
    likelihood = np.mean([token.logprob for token in reply.logprobs])
    print(f"{label} (mean log-probability {likelihood:.1f}):", re.sub(r"\s+", " ", reply.text).strip())


with tenon.LLM(MODEL) as llm:
    options = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0}
    show("Temperature 3", llm.generate("Once upon a time", temperature=3, seed=0, **options))
    show("With top-n-sigma", llm.generate("Once upon a time", sampler=top_n_sigma, **options))

    rut = "The cat sat on the mat. The cat sat on the mat."
    show("Greedy", llm.generate(rut, temperature=0, **options))
    show("With no repeats", llm.generate(rut, temperature=0, logit_processors=[no_repeats], **options))
