"""Version 1 of the gRPC API. `make protos` generates the modules from lexome.proto."""
