"""The learning rules. They take and return arrays, and do not depend on labels, files or protobuf messages."""
