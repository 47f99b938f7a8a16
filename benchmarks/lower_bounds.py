"""Lower bounds on the duration of an operation on this machine, from its calls, I/O and arithmetic."""

import os
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import consume_iterable, measure_matmul_flops, print_row, time_call, time_median


@dataclass(frozen=True)
class LowerBound:
    seconds: float
    description: str

    def __add__(self, other):
        return LowerBound(self.seconds + other.seconds, f"{self.description}, {other.description}")


def print_bound_row(title, seconds, bound):
    """Print a measured duration in `seconds`, its lower `bound`, and their ratio."""
    bound_text = f"{bound.description}: {bound.seconds * 1e3:,.4g} ms"
    print_row(title, f"{seconds * 1e3:,.4g} ms", bound_text, seconds / bound.seconds)


def estimate_arithmetic(flop_count):
    return LowerBound(flop_count / measure_matmul_flops(), "arithmetic")


class IoBounds:
    """Lower bounds for calls to the server at `address`, and for files in `directory`.

    Attributes:
        channel: A gRPC channel to the server.
        empty_call: The round trip of a health check.
        durable_call: That round trip, plus a small synchronous write.
    """

    def __init__(self, directory, address):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._path = Path(directory, "io-probe")
        check_health = health_pb2_grpc.HealthStub(self.channel).Check
        call_seconds = time_median(lambda: check_health(health_pb2.HealthCheckRequest()), 1000)
        self.empty_call = LowerBound(call_seconds, "an empty call")
        fsync_seconds = np.median([self.measure_write(200).seconds for _ in range(100)])
        self.durable_call = self.empty_call + LowerBound(fsync_seconds, "an fsync")
        self._socket_bytes_per_second = _measure_socket_bandwidth()

    def measure_write(self, size_bytes):
        with self._path.open("wb", buffering=0) as file:

            def write_and_sync():
                file.write(bytes(size_bytes))
                os.fdatasync(file.fileno())

            return LowerBound(time_call(write_and_sync), "writing")

    def measure_read(self, size_bytes):
        """Time a read from the page cache, which is where a recently written file is."""
        self._path.write_bytes(bytes(size_bytes))
        return LowerBound(time_call(np.fromfile, self._path, np.uint8), "reading")

    def estimate_transfer(self, size_bytes):
        return self.empty_call + LowerBound(size_bytes / self._socket_bytes_per_second, "a socket")


class WorkloadCost:
    """The minimum floating-point operations for a list of events, in a model with W and D.

    Attributes:
        cue_count: The number of distinct cues.
        outcome_count: The number of distinct outcomes.
        activation_flop_count: For the activations of all events.
        scoring_flop_count: For their predictions.
        learning_flop_count: For learning them.
    """

    def __init__(self, events):
        distinct_cues = set()
        distinct_outcomes = set()
        outcome_counts = np.empty(len(events))  # after each event
        for index, (cues, outcomes) in enumerate(events):
            distinct_cues.update(cues)
            distinct_outcomes.update(outcomes)
            outcome_counts[index] = len(distinct_outcomes)
        self.cue_count = len(distinct_cues)
        self.outcome_count = len(distinct_outcomes)
        encoded_labels = ("\0".join(labels).encode() for event in events for labels in event)
        self._label_encoding = LowerBound(time_call(consume_iterable, encoded_labels), "joining the labels")

        cue_occurrence_count = sum(len(cues) for cues, _ in events)
        self.activation_flop_count = 2 * cue_occurrence_count * self.outcome_count
        # Without V, scoring multiplies D either with each event's activations or once with W.
        self.scoring_flop_count = self.activation_flop_count
        if self.outcome_count < 2 * self.cue_count:
            self.scoring_flop_count += 2 * self.outcome_count**2 * min(self.cue_count, len(events))
        decision_flop_counts = 2 * outcome_counts * np.minimum(2 * outcome_counts, outcome_counts + 2 * self.cue_count)
        self.learning_flop_count = 4 * cue_occurrence_count * outcome_counts.mean() + decision_flop_counts.sum()

    def estimate_bound(self, flop_count):
        """Return the lower bound for encoding the events' labels and running `flop_count` operations."""
        return self._label_encoding + estimate_arithmetic(flop_count)


def _measure_socket_bandwidth(size_bytes=2**27):
    """Return the bytes per second of a loopback transfer between two arrays whose pages are already resident."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        data = np.ones(size_bytes, np.uint8)
        receiver, _ = listener.accept()
        threading.Thread(target=sender.sendall, args=(data,)).start()
        with receiver:
            return size_bytes / time_call(receiver.recv_into, data.copy(), size_bytes, socket.MSG_WAITALL)
