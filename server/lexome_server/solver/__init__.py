"""The least-squares solution of the decision network."""
