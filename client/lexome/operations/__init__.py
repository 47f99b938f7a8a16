"""The implementations of the client's multi-step and streaming calls."""
