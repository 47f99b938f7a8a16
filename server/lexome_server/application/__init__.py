"""The composition root: the server process, its configuration and its start-up."""
