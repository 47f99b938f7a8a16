"""The order of eviction, and the limit on loaded models."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import lexome
from lexome_server.concurrency.cancellation import CallCancelledError, bind_cancellation_check
from lexome_server.registry.memory_budget import MemoryBudget, MemoryPressureError, MemoryReservation, ReservationType
from processes import wait_until


def create_reservation(budget, size_bytes=0, reservation_type=ReservationType.MODEL):
    reservation = MemoryReservation(budget, lambda: None, reservation_type)
    reservation.resize(size_bytes)
    return reservation


def test_model_limit_ignores_tasks_and_its_wait_can_be_cancelled():
    budget = MemoryBudget(1000)
    budget.limit_loaded_models(1)
    budget.pin_reservation(create_reservation(budget, 1))
    waiting = create_reservation(budget)
    with budget.reserve_memory(1, "work", 0):
        assert budget.get_used_bytes() == 2
    with pytest.raises(lexome.ExhaustedError, match="1 models loaded"):
        waiting.resize(1)
    with bind_cancellation_check(lambda: True), pytest.raises(CallCancelledError):
        waiting.resize(1, 600)


@pytest.mark.parametrize(("size_bytes", "max_model_count"), [(41, 2), (1, 1)], ids=["memory", "model limit"])
def test_read_snapshot_neither_evicts_nor_waits(size_bytes, max_model_count):
    budget = MemoryBudget(100)
    budget.limit_loaded_models(max_model_count)
    idle_model = create_reservation(budget, 60)
    snapshot = create_reservation(budget, 0, ReservationType.READ_SNAPSHOT)
    with pytest.raises(MemoryPressureError):
        snapshot.resize(size_bytes, 600)
    assert (idle_model.size_bytes, snapshot.size_bytes) == (60, 0)


@pytest.mark.parametrize(("size_bytes", "max_model_count"), [(40, 3), (1, 2)], ids=["memory", "model limit"])
def test_pinned_read_snapshot_is_evicted_before_an_idle_model(size_bytes, max_model_count):
    budget = MemoryBudget(100)
    budget.limit_loaded_models(max_model_count)
    idle_model = create_reservation(budget, 40)
    snapshot = create_reservation(budget, 40, ReservationType.READ_SNAPSHOT)
    budget.pin_reservation(snapshot)
    new_model = create_reservation(budget, size_bytes)
    assert (idle_model.size_bytes, snapshot.size_bytes, new_model.size_bytes) == (40, 0, size_bytes)


def test_growth_without_a_timeout_waits_for_a_read_snapshot_that_is_being_loaded():
    budget = MemoryBudget(100)
    idle_model = create_reservation(budget, 40)
    snapshot = create_reservation(budget, 40, ReservationType.READ_SNAPSHOT)
    new_model = create_reservation(budget)
    with ThreadPoolExecutor(1) as executor:
        with snapshot.lock:
            growth = executor.submit(new_model.resize, 40)
            wait_until(lambda: new_model.pin_count)
        growth.result(60)
    assert (idle_model.size_bytes, snapshot.size_bytes, new_model.size_bytes) == (40, 0, 40)
