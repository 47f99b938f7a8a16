"""The Lexome server."""
