"""The selection of a backend. PyTorch and Ray are optional extras, so they are imported only when selected."""

from collections.abc import Iterator
from contextlib import contextmanager

from lexome_protos.errors import InvalidInputError, UnavailableError
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend


def create_backend(
    device_name: str | None = None,
    ray_address: str | None = None,
    shard_count: int | None = None,
    memory_bytes: int | None = None,
) -> Backend:
    """Return the backend for the options `--device`, `--ray`, `--shards` and `--memory` of `lexome serve`.

    Raises:
        InvalidInputError: The options are invalid, or conflict.
        UnavailableError: The required package, device or cluster is not available.
    """
    if device_name and ray_address:
        raise InvalidInputError("specify --device or --ray, not both: Ray shards use the CPUs of their nodes")
    if shard_count and not ray_address:
        raise InvalidInputError("--shards requires --ray")
    if device_name:
        with _translate_missing_package("torch", "--device"):
            from lexome_server.backends.torch_device import create_torch_backend
        return create_torch_backend(device_name)
    if ray_address:
        with _translate_missing_package("ray", "--ray"):
            from lexome_server.backends.ray.backend import RayBackend
            from lexome_server.backends.ray.cluster import RayCluster
        return RayBackend(RayCluster(ray_address, shard_count, memory_bytes))
    return LocalBackend()


@contextmanager
def _translate_missing_package(package_name: str, option_name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package_name:
            raise
        raise UnavailableError(
            f"{option_name} requires the package {package_name}: install Lexome with its extra [{package_name}]"
        ) from None
