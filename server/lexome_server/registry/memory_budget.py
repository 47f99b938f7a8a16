"""The memory budget of all models, with reservations, pins and least-recently-used eviction."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from rich.filesize import decimal

from lexome_protos.errors import ExhaustedError
from lexome_server.concurrency.cancellation import MAX_WAIT_SECONDS, POLL_INTERVAL_SECONDS, raise_if_cancelled

_MAX_LOADED_MODELS = 500  # each has a thread and open files


class MemoryPressureError(ExhaustedError):
    """The reservation is within the budget, but other models hold the memory. The caller may retry."""


class OverBudgetError(ExhaustedError):
    """The reservation would exceed the budget even if it were the only one."""


class ReservationType(Enum):
    MODEL = auto()  # evictable while it is not pinned
    READ_SNAPSHOT = auto()  # a model that gets only free memory, and is evicted first, even while it is pinned
    TASK = auto()  # a solve or an import, which is never evicted and does not count as a loaded model


class ReservationStatus(Enum):
    RELEASED = auto()
    GRANTED = auto()
    EVICTING = auto()  # chosen for eviction, so it can be neither pinned nor enlarged


class MemoryReservation:
    """One share of a MemoryBudget. Only this module assigns its attributes.

    Attributes:
        lock: The model's lifecycle lock, which is held to load or unload it, or to replace its history.
        evict: Unloads the model. It is called with `lock` held, on the thread that needs the memory.
        description: The subject of error messages, such as "the model".
        uses_backend_memory: Whether the memory is a GPU's or a cluster's, and so exempt from the host's limit.
    """

    def __init__(
        self,
        budget: "MemoryBudget",
        evict: Callable[[], None],
        reservation_type: ReservationType = ReservationType.MODEL,
        description: str = "the model",
    ) -> None:
        self.lock = threading.Lock()
        self.evict = evict
        self.reservation_type = reservation_type
        self.description = description
        self.status = ReservationStatus.RELEASED
        self.size_bytes = 0
        self.uses_backend_memory = False
        self.pin_count = 0
        self.last_use_time = 0.0
        self._budget = budget

    @property
    def is_read_snapshot(self) -> bool:
        return self.reservation_type is ReservationType.READ_SNAPSHOT

    def set_memory_location(self, uses_backend_memory: bool) -> None:
        self.uses_backend_memory = uses_backend_memory

    def resize(self, size_bytes: int, timeout_seconds: float = 0) -> None:
        """Set the size. Growth calls `MemoryBudget.grow_reservation`, which may evict other models."""
        if size_bytes > self.size_bytes:
            self._budget.grow_reservation(self, size_bytes, timeout_seconds)
        else:
            self.size_bytes = size_bytes  # waiting threads poll, so they need no notification


class MemoryBudget:
    """Grants reservations within the limits on memory and on the number of loaded models. Thread-safe."""

    def __init__(self, total_bytes: int, host_memory_limit: float = math.inf) -> None:
        """With a GPU or a cluster, `total_bytes` is that backend's memory, and `host_memory_limit` is the server's."""
        self.total_bytes = total_bytes
        self.host_memory_limit = host_memory_limit
        self._max_loaded_models = _MAX_LOADED_MODELS
        self._reservations: set[MemoryReservation] = set()
        self._condition = threading.Condition(threading.Lock())

    def set_total_bytes(self, total_bytes: int) -> None:
        """Change the budget for later growth. Reservations that exceed it are not evicted until then."""
        self.total_bytes = total_bytes

    def limit_loaded_models(self, max_model_count: int) -> None:
        """Lower the limit on loaded models to at most `max_model_count`."""
        self._max_loaded_models = min(self._max_loaded_models, max_model_count)

    def get_used_bytes(self) -> int:
        with self._condition:
            return _sum_sizes(self._reservations)

    def get_bytes_for_read_snapshots(self) -> int:
        """Return the part of the budget that is free or held by read snapshots."""
        with self._condition:
            return self.total_bytes - _sum_sizes([other for other in self._reservations if not other.is_read_snapshot])

    def pin_reservation(self, reservation: MemoryReservation) -> bool:
        """Protect a model from eviction until `unpin_reservation`. Returns False if its eviction has begun."""
        with self._condition:
            if reservation.status is ReservationStatus.EVICTING:
                return False
            reservation.pin_count += 1
            return True

    def unpin_reservation(self, reservation: MemoryReservation) -> None:
        with self._condition:
            reservation.pin_count -= 1
            reservation.last_use_time = time.monotonic()
            self._condition.notify_all()

    def release_reservation(self, reservation: MemoryReservation) -> None:
        """Return all of the reservation's memory to the budget. It can be resized again later."""
        with self._condition:
            reservation.size_bytes = 0
            reservation.status = ReservationStatus.RELEASED
            self._reservations.discard(reservation)
            self._condition.notify_all()

    @contextmanager
    def reserve_memory(self, size_bytes: int, description: str, timeout_seconds: float) -> Iterator[None]:
        """Hold memory for a task that is not a model. It raises as `grow_reservation` does."""
        reservation = MemoryReservation(self, lambda: None, ReservationType.TASK, description)
        self.pin_reservation(reservation)
        try:
            reservation.resize(size_bytes, timeout_seconds)
            yield
        finally:
            self.release_reservation(reservation)

    def require_total_bytes(self, size_bytes: int, description: str) -> None:
        """Raise OverBudgetError if `size_bytes` exceed the whole budget. Nothing is reserved."""
        if size_bytes > self.total_bytes:
            raise OverBudgetError(self._describe_shortage(description, size_bytes, held_bytes=0))

    def grow_reservation(self, reservation: MemoryReservation, size_bytes: int, timeout_seconds: float) -> None:
        """Enlarge `reservation` to `size_bytes`, evicting read snapshots and then idle models as necessary.

        A read snapshot neither evicts nor waits.

        Raises:
            MemoryPressureError: Other reservations still hold the memory after `timeout_seconds`.
            OverBudgetError: `size_bytes` exceed the budget.
        """
        deadline = time.monotonic() + timeout_seconds
        if not self.pin_reservation(reservation):  # otherwise two growing models could each wait to evict the other
            raise MemoryPressureError(f"cannot reserve {size_bytes:,} bytes: the model is being evicted")
        try:
            while victim := self._grant_or_select_victim(reservation, size_bytes, deadline):
                try:
                    victim.evict()
                finally:
                    self.release_reservation(victim)
                    victim.lock.release()
        finally:
            self.unpin_reservation(reservation)

    def _grant_or_select_victim(
        self, reservation: MemoryReservation, size_bytes: int, deadline: float
    ) -> MemoryReservation | None:
        """Grant `size_bytes` and return None, or return a reservation to evict first, with its lock held."""
        with self._condition:
            while True:
                others = self._reservations - {reservation}
                if self._fits_in_memory(reservation, size_bytes, others) and self._has_model_slot(reservation, others):
                    reservation.size_bytes = size_bytes
                    reservation.status = ReservationStatus.GRANTED
                    self._reservations.add(reservation)
                    return None
                if reservation.is_read_snapshot:
                    raise self._build_error(reservation, size_bytes, others)
                pinned = [other for other in others if other.pin_count and not other.is_read_snapshot]
                can_fit = self._fits_in_memory(reservation, size_bytes, pinned)
                candidates = _order_for_eviction(others) if can_fit else []
                for candidate in candidates:
                    if candidate.lock.acquire(blocking=False):
                        candidate.status = ReservationStatus.EVICTING
                        return candidate
                # A locked read snapshot is being loaded or deleted. It must not cause an error, so it is awaited.
                extra_seconds = MAX_WAIT_SECONDS if candidates and candidates[0].is_read_snapshot else 0
                if (
                    not self._fits_in_memory(reservation, size_bytes, [])
                    or time.monotonic() >= deadline + extra_seconds
                ):
                    raise self._build_error(reservation, size_bytes, pinned)
                raise_if_cancelled()
                self._condition.wait(POLL_INTERVAL_SECONDS)  # releasing a reservation's lock sends no notification

    def _fits_in_memory(
        self, reservation: MemoryReservation, size_bytes: int, others: Collection[MemoryReservation]
    ) -> bool:
        if size_bytes + _sum_sizes(others) > self.total_bytes:
            return False
        host_bytes = sum(other.size_bytes for other in others if not other.uses_backend_memory)
        return reservation.uses_backend_memory or size_bytes + host_bytes <= self.host_memory_limit

    def _has_model_slot(self, reservation: MemoryReservation, others: Collection[MemoryReservation]) -> bool:
        if reservation.reservation_type is ReservationType.TASK or reservation in self._reservations:
            return True
        return sum(other.reservation_type is not ReservationType.TASK for other in others) < self._max_loaded_models

    def _build_error(
        self, reservation: MemoryReservation, size_bytes: int, unevictable: Collection[MemoryReservation]
    ) -> ExhaustedError:
        description = reservation.description
        if not self._fits_in_memory(reservation, size_bytes, unevictable):
            held_bytes = _sum_sizes(unevictable)
            if size_bytes + held_bytes <= self.total_bytes:
                host_limit = decimal(int(self.host_memory_limit))
                message = (
                    f"{description} needs {decimal(size_bytes)} of host memory, and the host's limit is {host_limit}"
                )
            else:
                message = self._describe_shortage(description, size_bytes, held_bytes)
            fits_alone = self._fits_in_memory(reservation, size_bytes, [])
            return MemoryPressureError(message) if fits_alone else OverBudgetError(message)
        if not self._has_model_slot(reservation, unevictable):
            return MemoryPressureError(
                f"the server has {self._max_loaded_models} models loaded and in use, which is its limit. "
                "A low file descriptor limit lowers that; raise it with `ulimit -n`"
            )
        return MemoryPressureError(f"{description} needs the memory of a model that is being loaded or saved")

    def _describe_shortage(self, description: str, size_bytes: int, held_bytes: int) -> str:
        held_clause = f", of which models in use hold {decimal(held_bytes)}" if held_bytes else ""
        return (
            f"{description} needs {decimal(size_bytes)} of memory, "
            f"and the server's budget is {decimal(self.total_bytes)}{held_clause}. "
            "Raise it with `lexome serve --memory`, or use a model with eta_d=0, with float32, or with fewer labels"
        )


def _sum_sizes(reservations: Collection[MemoryReservation]) -> int:
    return sum(reservation.size_bytes for reservation in reservations)


def _order_for_eviction(reservations: Collection[MemoryReservation]) -> list[MemoryReservation]:
    """Return the read snapshots if there are any, and otherwise the idle models, least recently used first."""
    snapshots = [reservation for reservation in reservations if reservation.is_read_snapshot]
    candidates = snapshots or [reservation for reservation in reservations if not reservation.pin_count]
    return sorted(candidates, key=lambda reservation: reservation.last_use_time)
