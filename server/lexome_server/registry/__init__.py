"""The models that exist, the models that are loaded, and the memory budget."""
