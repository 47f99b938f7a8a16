"""One parser for each input format."""
