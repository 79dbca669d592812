"""Takes timing and luck out of speculation: drafts are always verified, and are right as far as a script says."""

import itertools

from internals import speculator_of

from tenon.core.speculative.draft_length import DraftLengthPolicy
from tenon.core.speculative.queued import QueuingSpeculator
from tenon.core.speculative.speculator import Proposal


class Eager(DraftLengthPolicy):
    """Verifies every draft token that it can get."""

    def is_due(self, rows):
        return True

    def is_worth_more(self, rows, spare, chances, growing, spent):
        return len(chances) < spare

    def choose(self, rows, spare, drafts, spent):
        counts = []
        for chances in drafts:
            counts.append(min(len(chances), spare - sum(counts)))
        return counts


def always_draft(engine):
    speculator = speculator_of(engine)
    speculator.policy = Eager(engine.backend.overlaps)
    if isinstance(speculator, QueuingSpeculator):
        speculator.lengths.length = lambda most: most


def script_drafts(engine, texts, vocab, rights=(99, 0, 1, 99, 2, 0, 0, 3), wrong_at=None):
    """Replaces the drafter's proposals. It still runs, and leaves in the KV cache what it leaves.

    `texts` are the prompts with their true replies. In turn, so many tokens of a draft as `rights` says are right.
    Or a token is right unless `wrong_at` holds for its position: then two engines that step differently soon agree.
    Returns the list that receives (the request's tokens, the draft tokens so far, the drafter's own proposal).
    """
    drafter = speculator_of(engine).drafter
    propose, turns = drafter.propose, itertools.cycle(rights)
    right, asked = {}, []

    def scripted(drafts):
        proposals = []
        for draft, own in zip(drafts, propose(drafts), strict=True):
            tokens, count = draft.request.tokens, len(draft.proposals)
            asked.append((list(tokens), draft.tokens[1:], own))
            text = next((text for text in texts if text[: len(tokens)] == tokens), [])
            if not count:
                right[draft] = next(turns)
            true = text[len(tokens) + count] if len(tokens) + count < len(text) else 0
            is_ready = own or drafter.name == "ngram"  # a draft model that is behind must not be asked to go on
            is_right = not wrong_at(len(tokens) + count) if wrong_at else count < right[draft]
            token = true if is_right else (true + 1) % vocab
            proposals.append(Proposal(token, 0.5) if is_ready else None)
        return proposals

    drafter.propose = scripted
    speculator_of(engine).is_lone = lambda requests: False  # a queued draft never passes through the host
    always_draft(engine)
    return asked
