"""The kind ndl with the Kalman rule: recursive least-squares learning of D."""
