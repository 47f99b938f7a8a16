"""Validation and conversion of untrusted HDF5 files."""
