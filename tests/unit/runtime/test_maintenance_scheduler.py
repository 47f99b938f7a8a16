"""The memory of deferred events."""

import math

import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.learners.base import BatchTooLargeError
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.model.model_state import ModelState
from lexome_server.model.sequence_contexts import DefaultSequenceKey
from lexome_server.rpc.batch_decoding import decode_batch
from lexome_server.runtime.maintenance_scheduler import flush_pending_updates, stage_or_free_memory


def test_deferred_events_stay_in_the_budget_until_it_needs_their_memory():
    reserved_sizes = []
    limit_bytes = math.inf

    def resize_reservation(size_bytes, timeout_seconds=0):
        if size_bytes > limit_bytes:
            raise lexome.ExhaustedError
        reserved_sizes.append(size_bytes)

    state = ModelState(lexome.Settings(eta_d=0), LocalBackend(), resize_reservation)
    event = pb.Event(cues=map(str, range(50)), outcomes=["A"])
    batch, _ = decode_batch(pb.Batch(events=[event] * 1000), state.settings, 0)
    for _ in range(3):
        state.commit_batch(stage_or_free_memory(state, batch, DefaultSequenceKey()))
    assert reserved_sizes == sorted(reserved_sizes)
    deferred_bytes = state.get_memory_bytes()
    limit_bytes = deferred_bytes - 1
    with pytest.raises(BatchTooLargeError):
        stage_or_free_memory(state, batch, DefaultSequenceKey())
    flush_pending_updates(state)
    state.commit_batch(stage_or_free_memory(state, batch, DefaultSequenceKey()))
    assert state.get_memory_bytes() < deferred_bytes - 3 * 1000 * 50 * 8
