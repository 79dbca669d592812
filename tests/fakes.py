"""Back ends with no model in them, and a tiny model with a tokenizer, for testing everything above the kernels."""

import zlib

import numpy as np

from tenon.backends.reference import sample
from tenon.core.state import PAGE_TOKENS
from tenon.core.step import Backend


class Fake(Backend):
    """Its state is the tokens themselves, kept in pages, and `logits` sees only what it reads back from them.

    So a page that is lost, shared wrongly or overwritten changes a reply. When it overlaps, a step runs as late as
    it may: when its results, or a later step's, are asked for.
    """

    page_bytes = 1

    def __init__(self, logits, step_tokens=256, step_outputs=64, overlaps=False):
        self.logits, self.step_tokens, self.step_outputs, self.overlaps = logits, step_tokens, step_outputs, overlaps
        self.steps, self.closed = [], 0
        self._queue, self._last = [], []

    def spare_bytes(self):
        return 256

    def allocate(self, pages, context):
        self.memory, self.context = np.full((pages, PAGE_TOKENS), -1), context

    def launch(self, chunks):
        assert not self.closed
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.step_tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.step_outputs
        for chunk in chunks:
            assert chunk.outputs <= len(chunk.tokens) > 0 and chunk.start + len(chunk.tokens) <= self.context
            assert chunk.tokens[0] >= 0 or (self.overlaps and not chunk.sampler.waits)
        results = []
        self.steps.append(chunks)
        self._queue.append((results, [(chunk, list(chunk.pages)) for chunk in chunks]))

        def wait():
            while not results:
                into, step = self._queue.pop(0)
                into += [self._run(chunk, pages) for chunk, pages in step]
                self._last = into
            return results

        return wait

    def _run(self, chunk, pages):
        for position, token in enumerate(chunk.tokens, chunk.start):
            page, slot = divmod(position, PAGE_TOKENS)
            self.memory[pages[page], slot] = token if token >= 0 else self._last[~token][0]
        end = chunk.start + len(chunk.tokens)
        history = self.memory[pages].reshape(-1)[:end].tolist()
        rows = np.array([self.logits(history[: row + 1]) for row in range(end - chunk.outputs, end)], np.float32)
        return sample(rows[0], chunk.sampler, end) if chunk.sampler else rows if chunk.outputs else None

    def describe(self):
        return {"device": "fake"}

    def read_ceiling(self):
        raise NotImplementedError

    def close(self):
        self.closed += 1


def hashed_logits(history, vocab=8):
    """Depends on every token of the history."""
    code = zlib.crc32(bytes(history))
    return np.array([(code >> 4 * token & 15) / 4 for token in range(vocab)], np.float32)
