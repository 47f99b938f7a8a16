"""Backends that keep the weights on a PyTorch device or a Ray cluster."""
