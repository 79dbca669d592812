"""`python -m tenon` is the `tenon` command."""

from tenon.cli import main

main()
