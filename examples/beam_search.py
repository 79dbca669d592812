"""Beam search, with no help from the engine but its prefix cache.

Each round asks for one token after every beam, as one batch. The beams share the prompt's pages, and their own full
pages too, so a round computes at most 32 tokens for each.
"""

import tenon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A mortise and tenon joint connects two pieces of wood. The tenon, cut on the end of one piece, fits into a hole "
    "in the other, and is then glued, pinned or wedged in place. Joiners have used it for some 7,000 years: it holds "
    "together well linings in Saxony and the lintels of Stonehenge. It is still popular today, because"
)


def beam_search(llm, prompt, width, length):
    """The likeliest continuation that was found, its log-probability, and the share of tokens that were cached."""
    beams, cached, asked = [(0.0, [])], 0, 0
    for _ in range(length):
        replies = llm.generate([prompt + tokens for _, tokens in beams], max_tokens=1, logprobs=width)
        longer = [
            (score + logprob, [*tokens, token])
            for (score, tokens), reply in zip(beams, replies, strict=True)
            for token, logprob in reply.logprobs[0].top
        ]
        beams = sorted(longer, reverse=True)[:width]
        cached += sum(reply.cached_tokens for reply in replies)
        asked += sum(reply.prompt_tokens for reply in replies)
    score, tokens = beams[0]
    return llm.tokenizer.decode(tokens), score, cached / asked


with tenon.LLM(MODEL) as llm:
    for width in 1, 4:
        text, score, cached = beam_search(llm, llm.tokenizer.encode(PROMPT), width, length=12)
        print(f"Width {width}: log-probability {score:.1f}, {cached:.0%} from the cache: {text!r}")
