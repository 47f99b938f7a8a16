"""Fault injection for the storage layer: failed file operations and simulated power loss.

`sweep.run_sweep` starts a worker process with `shim.c` preloaded. The worker runs a real server and client for each
case of `cases`, and compares the stored models with the event-by-event reference.
"""
