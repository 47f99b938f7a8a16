"""What `--backend` does not cover: many streams on several shards, a device with separate memory, and the options."""

import itertools
import os
import pickle
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings

import lexome
from lexome_server.application import server
from lexome_server.backends import factory
from lexome_server.learners.ndl.sharding.backend import ShardExecutor
from lexome_server.learners.ndl.sharding.cpu_device import CpuDevice
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.sharding.shard import Shard
from ndl_comparison import STREAM_CONFIGS, assert_stream_matches_reference, parametrize_v_threshold
from oracle import Oracle, generate_random_events
from processes import run_command, start_server_process


class PicklingExecutor(ShardExecutor):
    """Three shards in this process, which share no memory with the learner and get unequal numbers of panels."""

    def __init__(self, dtype, tuning):
        self._shards = [Shard(shard_index, dtype, tuning, CpuDevice(), nullcontext) for shard_index in range(3)]

    def assign_panels(self, panel_count, size_bytes):
        return tuple(itertools.islice(itertools.cycle([0, 1, 1, 0, 2]), panel_count))

    def execute_call(self, shard_indices, call, is_query):
        return [copy_by_pickle(copy_by_pickle(call).run_on(self._shards[index])) for index in shard_indices]


class PicklingBackend(LocalBackend):
    def create_executor(self, dtype, write_lock):
        return PicklingExecutor(dtype, self.tuning)


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


@parametrize_v_threshold
@settings(max_examples=25)
@given(config=STREAM_CONFIGS)
def test_random_streams_on_several_shards_match_reference(min_outcomes_for_v, config):
    assert_stream_matches_reference(PicklingBackend, "float64", min_outcomes_for_v, config)


@pytest.fixture(scope="module")
def simulated_gpu():
    """The CPU with a GPU's restrictions: its tensors do not mix with the host's arrays, and a transfer copies."""
    torch = pytest.importorskip("torch")
    from torch.utils._pytree import tree_leaves

    from lexome_server.backends.torch_device import TorchDevice

    class DeviceTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            name = function.__name__
            if name == "cpu":
                return arguments[0].as_subclass(torch.Tensor).clone()
            assert name not in ("numpy", "__array__"), "a device tensor was used as a numpy array"
            # Only indices may be on the host.
            operands = [arguments[0], *arguments[2:]] if name in ("__getitem__", "__setitem__") else arguments
            for operand in tree_leaves([operands, keywords]):
                is_array = isinstance(operand, torch.Tensor | np.ndarray)
                assert isinstance(operand, DeviceTensor) or not is_array, f"{name} mixes devices"
            return super().__torch_function__(function, types, arguments, keywords)

    class SimulatedGpu(TorchDevice):
        def allocate_array(self, shape, dtype):
            return super().allocate_array(shape, dtype).fill_(np.nan).as_subclass(DeviceTensor)

        def to_device(self, array):
            return super().to_device(array).clone().as_subclass(DeviceTensor)

    return SimulatedGpu(torch.device("cpu"))


def test_simulated_gpu_rejects_mixed_devices(simulated_gpu):
    device_tensor = simulated_gpu.to_device(np.eye(2))
    for invalid_operation in np.abs, lambda tensor: tensor @ np.eye(2), lambda tensor: tensor + tensor.cpu():
        with pytest.raises(AssertionError, match="device"):
            invalid_operation(device_tensor)


@parametrize_v_threshold
@settings(max_examples=6)
@given(config=STREAM_CONFIGS)
def test_learner_never_mixes_host_and_device_arrays(simulated_gpu, min_outcomes_for_v, config):
    assert_stream_matches_reference(
        lambda tuning: LocalBackend(tuning, simulated_gpu), "float32", min_outcomes_for_v, config
    )


def test_data_directory_moves_from_torch_to_local_backend(tmp_path):
    pytest.importorskip("torch")
    events = generate_random_events(np.random.default_rng(3), 400, 30, 150)
    with start_server_process(tmp_path, "--device", "cpu") as (_, address), lexome.connect(address) as client:
        client.create("m", eta=0.1, eta_d=0.1).learn(events[:200])
    with lexome.open(tmp_path) as client:
        client.model("m").learn(events[200:])
        Oracle(events).learn(events).assert_matches(client.model("m"), 1e-4)


def test_kinds_outside_backend_are_limited_by_host_memory(start_server, monkeypatch):
    monkeypatch.setattr(server, "compute_default_budget", lambda: 8 * 10**6)
    events = [([f"c{index}"], [f"O{index}"]) for index in range(1500)]
    with start_server(backend=LocalBackend(memory_bytes=10**9)) as (_, client):
        assert client.create("on-backend").learn(events).learned == 1500
        with pytest.raises(lexome.ExhaustedError, match=r"of host memory, and the host's limit is 8.0 MB"):
            client.create("on-host", kind="hebb").learn(events)


@pytest.mark.parametrize(
    ("required_package", "options", "expected_message"),
    [
        ("numpy", {"device_name": "cpu", "ray_address": "auto"}, "not both"),
        ("numpy", {"shard_count": 2}, "--shards requires --ray"),
        ("torch", {"device_name": "gpu"}, "must be cuda, cuda:N or cpu"),
        ("torch", {"device_name": "cuda:x"}, "must be cuda, cuda:N or cpu"),
        ("torch", {"device_name": "cuda:99"}, "requires a GPU build|no device cuda:99"),
    ],
)
def test_invalid_options_are_rejected(required_package, options, expected_message):
    pytest.importorskip(required_package)
    with pytest.raises(lexome.LexomeError, match=expected_message):
        factory.create_backend(**options)


@pytest.mark.parametrize(("package", "option"), [("torch", "--device=cpu"), ("ray", "--ray=auto")])
def test_error_names_missing_extra(tmp_path, package, option):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run_command("serve", "--data", tmp_path / "data", option, PYTHONPATH=python_path)
    assert result.returncode == 1
    assert result.stderr.endswith(f"requires the package {package}: install Lexome with its extra [{package}]\n")
