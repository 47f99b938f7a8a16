"""Compare the throughput of the asyncio client and the scikit-learn and River adapters with the sync client's.

python benchmarks/adapters.py
"""

import asyncio
import gc
import statistics
import tempfile
import time

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

import lexome
import lexome.aio
import lexome.river
import lexome.sklearn
from harness import print_report_header, print_row, start_server, time_awaitable, time_call

EVENT_COUNT = 100_000
UNARY_CALL_COUNT = 500
STREAMED_QUERY_COUNT = 20_000
REPEAT_COUNT = 5
STALL_PROBE_SECONDS = 0.001


def generate_events():
    """Return events for a small model, so that the client's overhead dominates."""
    rng = np.random.default_rng(0)
    cue_rows = rng.integers(2000, size=(EVENT_COUNT, 20)).tolist()
    outcome_rows = rng.integers(200, size=(EVENT_COUNT, 2)).tolist()
    return [
        ([f"c{cue_id}" for cue_id in cue_ids], [f"O{outcome_id}" for outcome_id in outcome_ids])
        for cue_ids, outcome_ids in zip(cue_rows, outcome_rows, strict=True)
    ]


async def iterate_async(items):
    for item in items:
        yield item


async def measure_max_stall(coroutine):
    """Run `coroutine`, and return the longest time in seconds for which the event loop was blocked."""
    task = asyncio.create_task(coroutine)
    max_stall_seconds = 0
    while not task.done():
        start_time = time.perf_counter()
        await asyncio.sleep(STALL_PROBE_SECONDS)
        max_stall_seconds = max(max_stall_seconds, time.perf_counter() - start_time - STALL_PROBE_SECONDS)
    await task
    return max_stall_seconds


def print_throughput(title, item_count, seconds, sync_seconds, sync_title="sync"):
    sync_text = f"{sync_title}: {item_count / sync_seconds:,.0f}"
    print_row(title, f"{item_count / seconds:,.0f} per second", sync_text, sync_seconds / seconds)


async def compare_calls(title, item_count, run_async, run_sync):
    async_durations = []
    sync_durations = []
    for _ in range(REPEAT_COUNT):
        async_durations.append(await time_awaitable(run_async))
        sync_durations.append(time_call(run_sync))
    print_throughput(title, item_count, statistics.median(async_durations), statistics.median(sync_durations))


async def benchmark_asyncio(sync_model, address, events):
    """Print the asyncio client's rows, and return the event loop's longest stall during a `learn`."""
    unary_inputs = [cues for cues, _ in events[:UNARY_CALL_COUNT]]
    streamed_inputs = [cues for cues, _ in events[:STREAMED_QUERY_COUNT]]
    async with lexome.aio.connect(address) as client:
        model = await client.model(sync_model.name)

        async def classify_sequentially():
            return [await model.classify(cues) for cues in unary_inputs]

        async def classify_stream():
            return [result async for result in model.classify_many(iterate_async(streamed_inputs))]

        await compare_calls(
            "classify",
            len(unary_inputs),
            classify_sequentially,
            lambda: [sync_model.classify(cues) for cues in unary_inputs],
        )
        await compare_calls(
            "classify_many, async source",
            len(streamed_inputs),
            classify_stream,
            lambda: list(sync_model.classify_many(streamed_inputs)),
        )
        await compare_calls("learn, list", len(events), lambda: model.learn(events), lambda: sync_model.learn(events))
        await compare_calls(
            "learn, async source",
            len(events),
            lambda: model.learn(iterate_async(events)),
            lambda: sync_model.learn(events),
        )
        return await measure_max_stall(model.learn(iterate_async(events)))


def benchmark_river(sync_model, address, events):
    classifier = lexome.river.LexomeClassifier(eta_d=0, server=address)
    sync_seconds = time_call(lambda: [sync_model.learn([event]) for event in events])
    seconds = time_call(
        lambda: [classifier.learn_one(dict.fromkeys(cues, 1), outcomes[0]) for cues, outcomes in events]
    )
    print_throughput("River's learn_one", len(events), seconds, sync_seconds, "sync, one event per call")


def benchmark_sklearn(sync_model, address, events):
    features = MultiLabelBinarizer(sparse_output=True).fit_transform(cues for cues, _ in events)
    classifier = lexome.sklearn.LexomeClassifier(eta_d=0, epochs=1, server=address)
    seconds = time_call(classifier.fit, features, [outcomes[0] for _, outcomes in events])
    print_throughput("scikit-learn's fit, one epoch", len(events), seconds, time_call(sync_model.learn, events))


def main():
    print_report_header()
    events = generate_events()
    gc.freeze()  # otherwise full garbage collections traverse the events, and are measured as stalls
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory) as server:
        model = server.client.create("adapters", eta_d=0)
        model.learn(events)
        max_stall_seconds = asyncio.run(benchmark_asyncio(model, server.address, events))
        benchmark_river(model, server.address, events[:UNARY_CALL_COUNT])
        benchmark_sklearn(model, server.address, events)
    print(f"\nThe event loop's longest stall during a learn from an async source: {max_stall_seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main()
