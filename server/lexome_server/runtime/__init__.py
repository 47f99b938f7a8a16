"""One loaded model: its writer thread, maintenance, event log, snapshots and recovery."""
