"""The list of commands."""

from typing import Annotated

import typer

from tenon.cli import bench, terminal
from tenon.cli.options import with_flag_groups

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("bench")(with_flag_groups(bench.bench))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.out(f"tenon {version('tenon-llm')}\n")
        raise typer.Exit


@app.callback()
def tenon(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """An LLM inference engine cut to fit one model on one machine."""
