"""Use cases that span the registry and a loaded model, one in each module."""
