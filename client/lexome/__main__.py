"""The entry point of `python -m lexome`."""

from lexome.cli import main

main()
