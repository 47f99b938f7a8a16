"""The partition of W, D and V into panels and shards."""
