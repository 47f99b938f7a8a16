"""Locks, cancellation and thread-parallel loops."""
