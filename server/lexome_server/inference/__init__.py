"""Scores of inputs, and the threshold rules that select outcomes from them."""
