"""Numerical routines that depend on no Lexome concept."""
