"""A seeded sample of the sweep in benchmarks/fault_injection.py, and checks that the harness detects data loss."""

import sys

import pytest

from storage_faults.operations import OPERATIONS
from storage_faults.sweep import Selection, run_sweep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the shim needs LD_PRELOAD and /proc")

SAMPLE_SIZE = 2
AFTER_ACKNOWLEDGEMENT = {"faults": ["power-loss"], "indices": [-1]}
REGRESSIONS = {
    "HDF5 reads back a write that failed": Selection(["trim"], ["ENOSPC"], list(range(8)), call_pattern="WRITE *"),
    "a retried restore finds an unsynced link": Selection(["restore"], ["EIO"], call_pattern="SYNC */checkpoints"),
    "SQLite ignores a failed directory sync": Selection(["learn_stream"], ["EIO"], call_pattern="SYNC *"),
    "SQLite deletes its write-ahead log after a failed open": Selection(
        ["recover"], ["ENOSPC-persistent"], call_pattern="TRUNCATE */log.db-shm"
    ),
    "SQLite calls a failed read malformed": Selection(["recover"], ["EIO"], [-1, -2], call_pattern="READ */log.db*"),
    "the import process cannot read its arguments": Selection(["import"], ["EIO"], [0], call_pattern="READ *(deleted)"),
}
SELECTIONS = REGRESSIONS | {
    "sample": Selection(sample_size=SAMPLE_SIZE),
    "acknowledged": Selection(**AFTER_ACKNOWLEDGEMENT),
    "log not synced": Selection(["learn"], ignored_sync_pattern="*/log.db-wal", **AFTER_ACKNOWLEDGEMENT),
    "directory not synced": Selection(["fork"], ignored_sync_pattern="*/models", **AFTER_ACKNOWLEDGEMENT),
}


@pytest.fixture(scope="module")
def results():
    """The results for each key of SELECTIONS, all from one worker process."""
    results = {name: [] for name in SELECTIONS}
    for selection_index, result in run_sweep(*SELECTIONS.values()):
        results[list(SELECTIONS)[selection_index]].append(result)
    return results


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_neither_loses_nor_duplicates_events(results, operation):
    sample = [result for result in results["sample"] if result.operation == operation]
    assert len(sample) == SAMPLE_SIZE
    assert any(result.call for result in sample)
    assert [str(result) for result in sample if result.failures] == []


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_acknowledged_change_survives_a_power_loss(results, operation):
    [result] = [result for result in results["acknowledged"] if result.operation == operation]
    assert result.failures == []


@pytest.mark.parametrize(("selection", "expected_lost_count"), [("log not synced", 4), ("directory not synced", 9)])
def test_the_harness_detects_a_missing_sync(results, selection, expected_lost_count):
    [result] = results[selection]
    assert result.failures
    assert result.lost_event_count >= expected_lost_count


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_known_hazard_is_handled(results, name):
    assert results[name]
    assert [str(result) for result in results[name] if result.failures] == []
