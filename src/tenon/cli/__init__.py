"""The `tenon` command. This file is how it starts and ends; `app.py` lists the commands, which have a file each.

Start-up time matters, so whatever is slow to import is imported by the function that needs it.
"""

import signal
import sys

INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # while Python shuts down, Ctrl-C would print a traceback


def _run() -> None:
    from tenon.cli import terminal
    from tenon.cli.app import app
    from tenon.errors import TenonError

    terminal.set_up()
    try:
        app(prog_name="tenon")
    except TenonError as error:
        terminal.show_error(error)
        sys.exit(1)
    except MemoryError:
        terminal.show_error(TenonError("The memory ran out. Close other programs, or use a smaller model or context."))
        sys.exit(1)
