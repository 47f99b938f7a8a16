"""The subcommands of `lexome`. The docstring of each command function is its help text."""
