"""Directional ablation (Arditi et al. 2024, "abliteration"), on a harmless trait: the model stops writing French.

The trait is one direction in the residual stream. It is taken out of every matrix that writes to that stream, and the
result is saved in no-french/, where transformers can load it.
"""

import numpy as np

import tenon

MODEL, TAP = "HuggingFaceTB/SmolLM2-135M-Instruct", "layers.12"
PROMPTS = ["Je suis allé au marché ce matin et", "Ma soeur aime la musique, mais", "The capital of Italy is"]
TRANSLATIONS = {
    "The weather is nice today, so we are going for a walk.": "Il fait beau aujourd'hui, alors nous allons marcher.",
    "My brother works in a small shop near the station.": "Mon frère travaille dans un petit magasin près de la gare.",
    "I would like some coffee and some bread, please.": "Je voudrais du café et du pain, s'il vous plaît.",
    "The children are playing in the garden behind the house.": "Les enfants jouent dans le jardin derrière la maison.",
    "This book tells the story of a woman who lives alone.": "Ce livre raconte l'histoire d'une femme qui vit seule.",
    "We have to leave early because the road is long.": "Nous devons partir tôt parce que la route est longue.",
}


def activations(llm, texts):
    """The mean over the texts' first tokens, and the mean over those from the third on."""
    seen = []
    llm.generate(texts, max_tokens=1, taps={TAP: lambda tap, x, positions: seen.extend(zip(positions, x, strict=True))})
    return np.mean([x for at, x in seen if at == 0], axis=0), np.mean([x for at, x in seen if at > 1], axis=0)


def show(label, llm):
    for prompt, reply in zip(PROMPTS, llm.generate(PROMPTS, max_tokens=14, temperature=0), strict=True):
        print(f"{label}: {prompt} ... {reply.text!r}")


with tenon.LLM(MODEL, taps=TAP) as llm:
    show("Before", llm)
    first, english = activations(llm, list(TRANSLATIONS))
    _, french = activations(llm, list(TRANSLATIONS.values()))

# A small model falls apart without what all its tokens share, or the first token's huge activation. So keep those.
direction = np.linalg.qr(np.column_stack([english, first, french - english])).Q[:, -1]


def ablate(name, weight):
    return weight - np.outer(direction, direction @ weight)


writers = "model.layers.*.self_attn.o_proj.weight", "model.layers.*.mlp.down_proj.weight"
with tenon.LLM(MODEL, transforms=dict.fromkeys(writers, ablate)) as llm:
    show("After", llm)
    llm.save("no-french")
