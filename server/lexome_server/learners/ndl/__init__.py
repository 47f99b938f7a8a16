"""The kind ndl: Rescorla-Wagner learning of W, and Widrow-Hoff learning of D."""
