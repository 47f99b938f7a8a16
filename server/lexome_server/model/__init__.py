"""A model's in-memory state."""
