"""The files in the data directory: HDF5 checkpoints, event logs, and crash-safe operations on them."""
