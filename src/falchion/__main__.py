"""`python -m falchion` is the `falchion` command."""

from falchion.cli.app import main

main()
