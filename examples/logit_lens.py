"""The logit lens (nostalgebraist 2020): what the model would say if it stopped at each layer. Draws logit_lens.svg.

One tap reads every layer's activations. Another puts them in place of the last layer's, so that they pass through the
model's own final norm and head.
"""

import html
from pathlib import Path

import numpy as np

import tenon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The Eiffel Tower is in the city of"
WIDTH, HEIGHT = 86, 17  # of a cell


def lens(llm, ids):
    """Yields each layer's tap, and for each position its likeliest token and that token's probability."""
    seen = {}
    llm.logits(ids, taps={"layers.*": lambda tap, x, positions: seen.setdefault(tap, []).append(x)})
    last = list(seen)[-1]
    for tap, parts in seen.items():
        logits = llm.logits(ids, taps={last: lambda _, x, positions, rows=parts: np.concatenate(rows)[positions]})
        yield tap, logits.argmax(axis=1), 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)


def cell(row, column, text, shade=0.0):
    x, y, shown = column * WIDTH, row * HEIGHT, html.escape(repr(text)[1:-1][:12])
    box = f'<rect x="{x}" y="{y}" width="{WIDTH}" height="{HEIGHT}" fill="#f59e0b" fill-opacity="{shade:.2f}"/>'
    return f'{box}<text x="{x + 3}" y="{y + HEIGHT - 4}">{shown}</text>'


with tenon.LLM(MODEL, taps="layers.*") as llm:
    ids, decode = llm.tokenizer.encode(PROMPT), llm.tokenizer.decode
    cells = [cell(0, column, decode([token])) for column, token in enumerate(ids, 1)]
    for row, (tap, tokens, chances) in enumerate(lens(llm, ids), 1):
        words = [decode([int(token)]) for token in tokens]
        cells += [cell(row, 0, tap), *(cell(row, at + 1, word, chances[at]) for at, word in enumerate(words))]
        print(f"{tap}: {words[-1]!r} {chances[-1]:.0%}")

size = f'width="{WIDTH * (len(ids) + 1)}" height="{HEIGHT * (row + 1)}"'
picture = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
Path("logit_lens.svg").write_text(f'{picture}<rect {size} fill="white"/>{"".join(cells)}</svg>\n', encoding="utf-8")
