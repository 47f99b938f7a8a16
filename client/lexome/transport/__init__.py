"""The connection to a remote or embedded server."""
