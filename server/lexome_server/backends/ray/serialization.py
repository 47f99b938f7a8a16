"""The serialization of calls and results between the server and its actors."""

import pickle
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Ray sends this many bytes inline with a call. A larger object goes through its object store, once for each node.
MAX_INLINE_BYTES = 100_000


class SerializedPayload(NamedTuple):
    """A pickle whose large arrays are out-of-band buffers, so that Ray copies them only once."""

    pickled: bytes
    buffers: list[NDArray[np.uint8]]

    @classmethod
    def from_value(cls, value: object) -> Self:
        buffers: list[NDArray[np.uint8]] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= MAX_INLINE_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        return cls(pickle.dumps(value, protocol=5, buffer_callback=keep_in_band), buffers)

    @property
    def size_bytes(self) -> int:
        return len(self.pickled) + sum(map(len, self.buffers))

    def deserialize_copy(self) -> Any:
        """Return the value with writable arrays. Ray's buffers are read-only, which the kernels do not accept."""
        return pickle.loads(self.pickled, buffers=[buffer.copy().data for buffer in self.buffers])

    def deserialize_view(self) -> Any:
        """Return the value without copying its large arrays, which may be read-only."""
        return pickle.loads(self.pickled, buffers=[buffer.data for buffer in self.buffers])
