"""The part of `tenon info MODEL --tp N` that is about the ranks. It loads no weight, so any machine can ask."""

from tenon.cli.options import ModelFlags
from tenon.report import size_text


def describe_ranks(model: str, flags: ModelFlags) -> dict[str, str]:
    from tenon.checks import require
    from tenon.core.layout import PAGE_TOKENS, lay_out
    from tenon.drafting import Drafting
    from tenon.extensions.plugins import load_plugins
    from tenon.parallel import MOST_RANKS
    from tenon.parallel.plans import require_divisible, share_of

    require("tp", flags.tp, 1, MOST_RANKS, whole=True)
    plugged = load_plugins(flags.plugin).families
    drafting = Drafting(model, flags.quant, flags.drafter, flags.draft_tokens, plugged, image_tokens=flags.image_tokens)
    whole = drafting.target.model
    require_divisible(whole, flags.tp)
    shares = [share_of(whole, rank, flags.tp) for rank in range(flags.tp)]
    first, context = shares[0], flags.context or whole.context
    layout, page_bytes = lay_out(
        first.model.states,
        lambda x: 2 * x.page_rows * (1 + x.values) * x.heads * x.dim,
        whole.drafts,
        whole.block_tokens,
    )
    fixed_pages = layout.fixed_pages(context)
    return {
        **{f"weights of rank {rank}": size_text(share.weight_bytes) for rank, share in enumerate(shares)},
        "state a token, on each": size_text(layout.keeps_history * page_bytes / PAGE_TOKENS),
        "more state a sequence, on each": f"up to {size_text(fixed_pages * page_bytes)}" if fixed_pages else "none",
        "exchanges a step": str(first.sums),
        "sent a token, by each": size_text(first.sent_bytes),
    }
