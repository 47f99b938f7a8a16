"""Evaluation, measures and other analyses, as functions of a model's state."""
