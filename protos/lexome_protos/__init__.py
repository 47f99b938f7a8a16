"""The contract between client and server: the gRPC API, and the types, limits and conventions that both sides use."""
