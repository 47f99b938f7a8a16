"""The kind competitive: winner-take-all clustering of the inputs."""
