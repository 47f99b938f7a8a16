"""The gRPC layer: handlers, authentication, admission, and conversion between messages and arrays."""
