"""`tenon bench`: shows what `tenon.benchmark` measures."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tenon.cli import terminal
from tenon.cli.options import AsJson, ModelFlags, ModelName

if TYPE_CHECKING:
    from tenon.benchmark import Benchmark


def bench(
    model: ModelName,
    flags: ModelFlags,
    prompt: Annotated[int, typer.Option(metavar="N", help="Tokens to prefill in each sequence; 0 skips it.")] = 512,
    gen: Annotated[int, typer.Option(metavar="N", help="Tokens to decode in each sequence; 0 skips it.")] = 128,
    depth: Annotated[int, typer.Option(metavar="N", help="Tokens already in each sequence, which are not timed.")] = 0,
    batch: Annotated[int, typer.Option(metavar="N", help="Sequences that run together.")] = 1,
    runs: Annotated[int, typer.Option(metavar="N", help="Timed runs, of which the median counts.")] = 3,
    temperature: Annotated[float, typer.Option(metavar="T", help="For sampling; 0 is greedy.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode speed.

    MODEL may also be shape:qwen3-8b or the like: a published model's shape, with random weights.
    """
    from tenon import benchmark

    benchmark.check_settings(prompt, gen, depth, batch, runs)
    with flags.open(model) as llm:
        result = benchmark.measure(llm, prompt, gen, depth, batch, runs, temperature)
    if as_json:
        terminal.show_json({**dataclasses.asdict(result), "quant": flags.quant})
    else:
        terminal.show_table(flags.title(result.model), _rows(result))


def _rows(result: "Benchmark") -> Iterator[tuple[str, str]]:
    yield from result.backend.items()
    yield "settings", f"batch {result.batch}, depth {result.depth}, {result.sampling}, median of {result.runs}"
    if result.prefill_tok_s is not None:
        yield f"prefill {result.prompt}", _rate(result.prefill_tok_s, result.prefill_runs_tok_s)
    if result.decode_tok_s is not None:
        yield f"decode {result.gen}", _rate(result.decode_tok_s, result.decode_runs_tok_s)
        read = f"{result.decode_gb_s:,.2f} GB/s"
        if result.ceiling_share is not None:
            read += f", {result.ceiling_share:.0%} of the {result.ceiling_gb_s:,.1f} GB/s that this device can read"
        yield "decode reads", read


def _rate(median: float, runs: list[float]) -> str:
    spread = f" (from {min(runs):,.1f} to {max(runs):,.1f})" if len(runs) > 1 else ""
    return f"{median:,.1f} tokens/s{spread}"
