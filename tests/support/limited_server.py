"""A server with small request-memory pools, and ways to keep its calls waiting."""

import queue
import threading
from contextlib import contextmanager
from typing import NamedTuple

import grpc

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lexome_server.application.server import Server
from lexome_server.rpc import interceptor, request_memory

TOKEN = "write-0123456789abcdef"
READ_TOKEN = "read-0123456789abcdef"
LONG_EVENT = pb.Event(cues=[4000 * character for character in "abcd"], outcomes=["A"])
EVENTS_PER_MEGABYTE = 62  # of LONG_EVENT


class LimitedServer(NamedTuple):
    server: Server
    client: lexome.Client
    stub: LexomeStub
    memory: request_memory.RequestMemory

    def count_waiters(self):
        return sum(len(pool._waiters) for pool in self.memory._pools.values())

    def count_holders(self):
        return sum(len(pool._holders) for pool in self.memory._pools.values())


@contextmanager
def start_limited_server(start_server, monkeypatch, **config):
    """Yield a `LimitedServer` whose pools admit one large request for each model, and two in total."""
    monkeypatch.setattr(request_memory, "_MIN_LARGE_POOL_BYTES", 20 * 10**6)
    monkeypatch.setattr(request_memory, "_MODEL_BUDGET_TO_POOL_RATIO", 10**9)
    created_memories = []

    def create_request_memory(model_budget):
        created_memories.append(request_memory.RequestMemory(model_budget))
        return created_memories[0]

    monkeypatch.setattr(interceptor, "RequestMemory", create_request_memory)
    with (
        start_server(**config) as (server, client),
        # Without BDP probing, the responses that a client does not read stay with the server.
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        yield LimitedServer(server, client, LexomeStub(channel), created_memories[0])


@contextmanager
def block_writer(server, model_name):
    """Occupy the model's writer thread for the duration of a `with` block."""
    unblock = threading.Event()
    with server.registry.acquire_model(model_name) as model:
        model.writer.submit(lambda: unblock.wait(120))
        try:
            yield
        finally:
            unblock.set()


def build_large_request(request_type, model_name, megabytes):
    return request_type(model=model_name, batch={"events": [LONG_EVENT] * (EVENTS_PER_MEGABYTE * megabytes)})


def create_request_queue(*requests):
    """Return a queue with `requests`, and an iterator that blocks on it until it gets None."""
    request_queue = queue.SimpleQueue()
    for request in requests:
        request_queue.put(request)
    return request_queue, iter(request_queue.get, None)


def build_token_metadata(token):
    return [("authorization", f"Bearer {token}")] if token else []


def count_classified_inputs(responses):
    return sum(len(response.cue_counts) for response in responses)
