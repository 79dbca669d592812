"""Back ends with no model in them, for testing everything above the kernels."""

import copy
import dataclasses
import zlib

import numpy as np

from tenon.backends.reference import sample
from tenon.core.backend import Backend
from tenon.core.chunk import ChunkResult
from tenon.core.ir.graph import MAIN_PASS
from tenon.core.kv_cache.spec import PAGE_TOKENS, pages_for


class Fake(Backend):
    """A back end whose KV cache holds the tokens themselves. `logits` sees only what it reads back from the pages.

    So a page that is lost, shared wrongly or overwritten changes a reply. When it overlaps, a step runs as late as
    it may: when its results, or a later step's, are asked for.
    """

    device_type = "fake"
    page_bytes = 1

    def __init__(self, logits, step_tokens=256, step_outputs=64, overlaps=False, prefill_step_tokens=0):
        self.prefill_step_tokens = prefill_step_tokens
        self.logits = logits
        self.step_tokens = step_tokens
        self.step_outputs = step_outputs
        self.overlaps = overlaps
        self.steps = []
        self.closed = 0  # times
        self._queue = []  # the steps that are launched, but have not run
        self._last = []  # the results of the last that ran

    def spare_bytes(self):
        return 256

    def allocate(self, pages, context):
        self.memory, self.context = np.full((pages, PAGE_TOKENS), -1), context

    def launch(self, chunks, pass_name=MAIN_PASS):
        assert not self.closed
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= max(self.step_tokens, self.prefill_step_tokens)
        assert sum(chunk.num_outputs for chunk in chunks) <= self.step_outputs
        for chunk in chunks:
            assert chunk.num_outputs <= len(chunk.tokens) > 0 and chunk.start + len(chunk.tokens) <= self.context
            assert chunk.tokens[0] >= 0 or (self.overlaps and not chunk.samplers[0].needs_last_token)
        results = []
        self.steps.append(chunks)
        self._queue.append((results, [_frozen(chunk) for chunk in chunks]))

        def wait():
            while not results:
                self._run_next()
            return results

        return wait

    def wait_until_nearly_done(self):
        while self._queue:
            self._run_next()

    def _run_next(self):
        into, step = self._queue.pop(0)
        into += self._run(step)
        self._last = into

    def launch_sampling(self):
        """From now on the last step's samplers may change, since a device would have read them."""
        for chunk in self._queue[-1][1]:
            chunk.samplers = [copy.copy(sampler) for sampler in chunk.samplers]

    def _run(self, step):
        return [self._result(chunk, self._remember(chunk)) for chunk in step]

    def _tokens(self, chunk):
        return [token if token >= 0 else self._last[~token].samples[0][0] for token in chunk.tokens]

    def _remember(self, chunk):
        for position, token in enumerate(self._tokens(chunk), chunk.start):
            page, slot = divmod(position, PAGE_TOKENS)
            self.memory[chunk.block_table[page], slot] = token
        return self.memory[chunk.block_table].reshape(-1)[: chunk.start + len(chunk.tokens)].tolist()

    def _result(self, chunk, history):
        end = len(history)
        rows = np.array([self.logits(history[: row + 1]) for row in range(end - chunk.num_outputs, end)], np.float32)
        if chunk.samplers:
            outputs = zip(rows, chunk.samplers_by_position(), strict=True)
            return ChunkResult([sample(row, sampler, position) for row, (position, sampler) in outputs])
        return ChunkResult(rows=rows if chunk.num_outputs else None)

    def describe(self):
        return {"device": "fake"}

    def read_ceiling(self, working_set=None):
        raise NotImplementedError

    def close(self):
        self.closed += 1


class Exacting(Fake):
    """A fake back end for any layout. A page holds its role and all the tokens up to the last that was written to it.

    Every page that a chunk can see must hold exactly what it should, both before and after the step's other chunks
    have written, so a page that is stale, early, another table's or another sequence's fails at once. Only what was
    written as a draft may be taken back, and a slot can take back no more than the layout's number.
    """

    def __init__(self, logits, layout, **limits):
        super().__init__(logits, **limits)
        self.layout, self.touched = layout, set()

    def allocate(self, pages, context):
        self.memory, self.context = [(None, b"", 0)] * pages, context

    def _run(self, step):
        for source, destination in (pair for chunk in step for pair in chunk.page_copies):
            self.memory[destination] = self.memory[source]
            self.touched.add(destination)
        histories = []
        for chunk in step:
            before = self._contents(chunk, chunk.start)
            history = max((self.memory[page][1][:end] for page, _, end in before), key=len, default=b"")
            assert len(history) == chunk.start and chunk.num_drafts <= self.layout.max_drafts
            for page, role, end in before:
                found_role, tokens, certain = self.memory[page]
                assert (found_role, tokens[:end]) == (role, history[:end]) and certain <= end
            histories.append(history + bytes(self._tokens(chunk)))
        after = [
            (page, (role, history[:end], min(end, chunk.end - chunk.num_drafts)), end > chunk.start)
            for chunk, history in zip(step, histories, strict=True)
            for page, role, end in self._contents(chunk, len(history))
        ]
        for chunk, history in zip(step, histories, strict=True):
            for position, state_slot in chunk.checkpoints:
                assert chunk.start < position < chunk.end and position % PAGE_TOKENS == 0 and not chunk.num_drafts
                after += [(page, (~part, history[:position], position), True) for part, page in enumerate(state_slot)]
        written = [page for page, _, is_written in after if is_written]
        assert len(set(written)) == len(written) and all(0 <= page < len(self.memory) for page, _, _ in after)
        assert not any(page in written for page, _, is_written in after if not is_written)
        self.touched.update(written)
        for page, contents, is_written in after:
            if is_written:
                self.memory[page] = contents
        return [self._result(chunk, history) for chunk, history in zip(step, histories, strict=True)]

    def _contents(self, chunk, tokens):
        """(page, role, how many tokens it knows) for all that `chunk` can see of the first `tokens`."""
        layout = self.layout
        length = pages_for(tokens)
        firsts = [max(chunk.start + 1 - window, 0) // PAGE_TOKENS for window in layout.windows]
        tables = [(chunk.block_table, 0)] if layout.has_full_attention else []
        tables += zip(chunk.window_tables, firsts, strict=True)
        assert len(chunk.state_slot) == layout.slot_pages and len(chunk.block_table) >= length
        return [(page, ~part, tokens) for part, page in enumerate(chunk.state_slot) if tokens] + [
            (table[index], role, min((index + 1) * PAGE_TOKENS, tokens))
            for role, (table, first) in enumerate(tables)
            for index in range(first, length)
        ]


def _frozen(chunk):
    """A copy of a chunk, whose own lists are good only during `launch`."""
    windows = [list(table) for table in chunk.window_tables]
    lists = {name: list(getattr(chunk, name)) for name in ("block_table", "state_slot", "checkpoints")}
    return dataclasses.replace(chunk, window_tables=windows, **lists)


def hashed_logits(history, vocab=8):
    """Logits that depend on every token of the history."""
    code = zlib.crc32(bytes(history))
    return np.array([(code >> 4 * token & 15) / 4 for token in range(vocab)], np.float32)
