"""The budget for the memory that calls in progress take, apart from the budget for models.

Each stage of a call has pools of its own, and a call reserves in the order of `Stage`, once for each stage, so no
cycle of waits can form. Each role has its own pools, and small reservations have other pools than large ones. No
writer thread and no holder of a model's lock may reserve.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, IntEnum, auto
from itertools import product

from lexome_server.concurrency.memory_pool import MemoryPool, Reservation
from lexome_server.registry.memory_budget import MemoryBudget
from lexome_server.rpc.admission import Call

UNRESERVED_BYTES = 2**20  # of one stage of one call; the limits on calls bound their sum

_MAX_SMALL_RESERVATION_BYTES = 8 * 2**20
_SMALL_POOL_BYTES = 32 * 2**20
_MIN_LARGE_POOL_BYTES = 256 * 2**20
_MODEL_BUDGET_TO_POOL_RATIO = 64
_SPARE_BUDGET_FRACTION = 0.5  # of the unused budget for models; the remainder is left for models to grow into
_NO_RESERVATION = nullcontext()


class Stage(IntEnum):
    FIRST_SCAN = auto()  # the serialized first request
    ARGUMENTS = auto()  # the parsed first request without its batch, and in-memory spools, until the call ends
    LATER_SCAN = auto()  # any other serialized request
    PAYLOAD = auto()  # the parsed batch of one request
    DECODE = auto()  # one part of that batch as sparse rows, with its text expanded
    INPUT = auto()  # the decoded input of a unary call, until the call ends
    CLASSIFY = auto()  # one chunk of scores, and its responses
    RANK = auto()  # the same under the expected-rank rule, which may have to build tables first
    ANALYZE = auto()  # the working memory of an analysis
    ENCODE = auto()  # a response with the model's settings


# These are held for an unbounded time, so a few models would fill a pool of fixed size and block all other models.
_LONG_STAGES = (Stage.RANK, Stage.ANALYZE)


class Role(Enum):
    WRITE = auto()  # a method that changes a model
    READ = auto()  # any other method, with full access
    READ_ONLY_TOKEN = auto()


class RequestMemory:
    """The pools of one server.

    Args:
        model_budget: The budget for models. It sets the size of the pools, and the pools of `_LONG_STAGES` may exceed
            their size by a part of what it has unused. Nothing is reserved from it, so no model is ever evicted.
    """

    def __init__(self, model_budget: MemoryBudget) -> None:
        self._model_budget = model_budget
        host_budget_bytes = int(min(model_budget.total_bytes, model_budget.host_memory_limit))
        large_pool_bytes = max(_MIN_LARGE_POOL_BYTES, host_budget_bytes // _MODEL_BUDGET_TO_POOL_RATIO)
        self._pools: dict[tuple[Stage, Role, bool], MemoryPool] = {}
        for stage, role, is_large in product(Stage, Role, (False, True)):
            capacity_bytes = large_pool_bytes if is_large else _SMALL_POOL_BYTES
            if stage in _LONG_STAGES:
                self._pools[stage, role, is_large] = MemoryPool(capacity_bytes, self._get_spare_bytes)
            else:
                self._pools[stage, role, is_large] = MemoryPool(capacity_bytes)

    def get_pool(self, stage: Stage, role: Role, byte_count: int) -> MemoryPool:
        return self._pools[stage, role, byte_count > _MAX_SMALL_RESERVATION_BYTES]

    def _get_spare_bytes(self) -> int:
        budget = self._model_budget
        unused_bytes = min(budget.total_bytes - budget.get_used_bytes(), budget.host_memory_limit)
        long_pools = (pool for (stage, _, _), pool in self._pools.items() if stage in _LONG_STAGES)
        return int(_SPARE_BUDGET_FRACTION * unused_bytes) - sum(pool.get_reserved_bytes() for pool in long_pools)


class CallMemory:
    """The reservations of one call, for its handler's thread.

    Attributes:
        request_bytes: The serialized size of the call's latest request.
        spool_memory_bytes: How much each spool of an analysis may keep in memory.
    """

    def __init__(self, request_memory: RequestMemory, call: Call, is_writing: bool) -> None:
        self.request_bytes = 0
        self.spool_memory_bytes = UNRESERVED_BYTES
        self._request_memory = request_memory
        self._call = call
        self._is_writing = is_writing
        self._reservations: dict[Stage, tuple[MemoryPool, Reservation]] = {}

    def reserve_stage(self, stage: Stage, byte_count: int, before_wait: Callable[[], None] | None = None) -> None:
        """Release the reservation of `stage`, and wait for a new one. See `MemoryPool.acquire`."""
        self.release_stage(stage)
        if byte_count > UNRESERVED_BYTES:
            pool = self._request_memory.get_pool(stage, self._get_role(), byte_count)
            reservation = Reservation(byte_count, self._call.model_name, self._call)
            pool.acquire(reservation, before_wait)
            self._reservations[stage] = (pool, reservation)

    def hold_stage(self, stage: Stage, byte_count: int) -> AbstractContextManager[None]:
        """Reserve for the duration of a `with` block."""
        return self._hold_reservation(stage, byte_count) if byte_count > UNRESERVED_BYTES else _NO_RESERVATION

    @contextmanager
    def _hold_reservation(self, stage: Stage, byte_count: int) -> Iterator[None]:
        self.reserve_stage(stage, byte_count)
        try:
            yield
        finally:
            self.release_stage(stage)

    def shrink_stage(self, stage: Stage, byte_count: int) -> None:
        """Release all but `byte_count` bytes of the reservation of `stage`."""
        if stage in self._reservations:
            pool, reservation = self._reservations[stage]
            pool.shrink_reservation(reservation, byte_count)

    def release_stage(self, stage: Stage) -> None:
        """Release the reservation of `stage`, if there is one."""
        if stage in self._reservations:
            pool, reservation = self._reservations.pop(stage)
            pool.release(reservation)

    def release_all(self) -> None:
        for stage in list(self._reservations):
            self.release_stage(stage)

    def _get_role(self) -> Role:
        if self._call.is_read_only:
            return Role.READ_ONLY_TOKEN
        return Role.WRITE if self._is_writing else Role.READ


CALL_MEMORY: ContextVar[CallMemory] = ContextVar("call_memory")  # gRPC runs each call in a context of its own
