"""Long reads pause learning only for a bounded time, and their snapshots displace no model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import lexome
from lexome_server.learners.ndl.deferred_learner import DeferredNdlLearner
from lexome_server.model.model_state import ModelState
from lexome_server.operations import long_read
from lexome_server.rpc.authentication import AccessPolicy
from processes import wait_until

EVENTS = [([f"cue{index % 7}", f"cue{index % 5 + 7}"], [f"outcome{index % 3}"]) for index in range(30)]
TEST_EVENTS = EVENTS * 10
FULL_TOKEN = "full-token-0123456789"
READ_TOKEN = "read-token-0123456789"
ACCESS_POLICY = AccessPolicy(FULL_TOKEN, READ_TOKEN)
MEMORY_FOR_THREE_MODELS = 7_500_000  # a small model takes about 2.2 MB

for_both_tokens = pytest.mark.parametrize("token", [FULL_TOKEN, READ_TOKEN], ids=["full token", "read-only token"])


class SlowScores:
    """Makes every input a chunk of its own that takes 0.2 s, until `finish` is called."""

    def __init__(self, monkeypatch):
        self.started = threading.Event()
        self.call_count = 0
        self._finished = threading.Event()
        compute_scores = DeferredNdlLearner.compute_scores

        def compute_scores_slowly(*arguments):
            self.call_count += 1
            self.started.set()
            self._finished.wait(0.2)
            return compute_scores(*arguments)

        monkeypatch.setattr(DeferredNdlLearner, "compute_scores", compute_scores_slowly)
        monkeypatch.setattr(ModelState, "get_score_chunk_size", lambda *_: 1)
        monkeypatch.setattr(long_read, "MAX_PAUSE_SECONDS", 0.1)

    def finish(self):
        self._finished.set()


@pytest.fixture
def start_slow_read(monkeypatch):
    """A function that starts a read on another thread, and returns its future and its SlowScores."""
    with ThreadPoolExecutor(1) as executor:
        slow_scores = None

        def start_read(read):
            nonlocal slow_scores
            slow_scores = SlowScores(monkeypatch)
            future = executor.submit(read)
            assert slow_scores.started.wait(60)
            return future, slow_scores

        yield start_read
        if slow_scores:
            slow_scores.finish()


def get_snapshot_names(server):
    return [name for name in server.registry.data_directory.list_model_names() if name.startswith("lexome-temporary-")]


def wait_for_read_on_snapshot(server, slow_scores):
    wait_until(lambda: get_snapshot_names(server))
    call_count = slow_scores.call_count
    wait_until(lambda: slow_scores.call_count > call_count)


def wait_for_paused_learning(server, model_name):
    writer = server.registry.loaders[model_name].model.writer
    wait_until(lambda: writer.get_change_delay(0) > 1)


def test_evaluation_moves_to_a_snapshot_of_one_revision(server, create_model, start_slow_read):
    model = create_model()
    model.learn(EVENTS)
    expected_by_count = {30: model.evaluate(TEST_EVENTS, per_event=True)}
    future, slow_scores = start_slow_read(lambda: model.evaluate(TEST_EVENTS, per_event=True))
    model.learn(EVENTS[:1])
    reference = model.fork(f"{model.name}-reference")
    wait_for_read_on_snapshot(server, slow_scores)
    assert model.learn(EVENTS).events_seen == 61
    assert not future.done()
    slow_scores.finish()
    evaluation = future.result(60)
    expected_by_count[31] = reference.evaluate(TEST_EVENTS, per_event=True)
    expected = expected_by_count[evaluation.events_seen]
    assert (evaluation.events, evaluation.revision) == (len(TEST_EVENTS), expected.revision)
    assert evaluation.rms_error == pytest.approx(expected.rms_error, rel=1e-12)
    assert evaluation.rows["event"].tolist() == expected.rows["event"].tolist()
    assert get_snapshot_names(server) == []


@pytest.mark.parametrize("sample_count", [1000, 1001], ids=["under the read lock", "on the writer"])
def test_expected_ranks_do_not_stall_learning(create_model, start_slow_read, sample_count):
    model = create_model()
    model.learn(EVENTS)
    rule = lexome.ExpectedRank(samples=sample_count)
    future, slow_scores = start_slow_read(lambda: model.expected_ranks(2, rule=rule))
    assert model.learn(EVENTS).events_seen == 60
    assert not future.done()
    slow_scores.finish()
    assert future.result(60).events_seen in (30, 60)


@for_both_tokens
def test_without_free_memory_no_model_is_evicted_and_only_the_full_token_pauses_learning(
    start_server, start_slow_read, token
):
    with (
        start_server(access_policy=ACCESS_POLICY, memory=MEMORY_FOR_THREE_MODELS) as (server, owner),
        lexome.connect(server.address, token) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        model = owner.create("model")
        model.learn(EVENTS)
        idle_names = [owner.create(name).name for name in ("idle1", "idle2")]
        evaluation, slow_scores = start_slow_read(lambda: client.model("model").evaluate(TEST_EVENTS))
        learning = executor.submit(model.learn, EVENTS)
        if token == READ_TOKEN:
            with pytest.raises(lexome.ExhaustedError, match=r"read-only token.*memory budget"):
                evaluation.result(60)
        else:
            wait_for_paused_learning(server, "model")
            slow_scores.finish()
            assert evaluation.result(60).events_seen == 30
        assert learning.result(60).events_seen == 60
        assert all(server.registry.loaders[name].model for name in idle_names)


@for_both_tokens
def test_snapshot_is_evicted_when_a_model_needs_its_memory(start_server, start_slow_read, token):
    with (
        start_server(access_policy=ACCESS_POLICY, memory=MEMORY_FOR_THREE_MODELS) as (server, owner),
        lexome.connect(server.address, token) as client,
    ):
        model = owner.create("model")
        model.learn(EVENTS)
        evaluation, slow_scores = start_slow_read(lambda: client.model("model").evaluate(TEST_EVENTS))
        model.learn(EVENTS)
        wait_for_read_on_snapshot(server, slow_scores)
        new_names = [owner.create(name).name for name in ("new1", "new2")]
        assert all(server.registry.loaders[name].model for name in ["model", *new_names])
        slow_scores.finish()
        if token == READ_TOKEN:
            with pytest.raises(lexome.ExhaustedError, match=r"read-only token.*snapshot was evicted"):
                evaluation.result(60)
        else:
            assert (evaluation.result(60).events, evaluation.result().events_seen) == (len(TEST_EVENTS), 60)
        assert get_snapshot_names(server) == []


def test_restore_does_not_wait_for_a_read_that_has_no_snapshot(start_server, start_slow_read):
    with start_server(memory=3 * 10**6) as (_, client):
        model = client.create("model")
        model.learn(EVENTS)
        model.checkpoint("first")
        model.learn(EVENTS)
        evaluation, slow_scores = start_slow_read(lambda: model.evaluate(TEST_EVENTS))
        restored_info = model.restore("first")
        assert not evaluation.done()
        slow_scores.finish()
        assert (evaluation.result(60).events_seen, evaluation.result().revision) == (30, restored_info.revision)


def test_delete_ends_a_long_read(create_model, start_slow_read):
    model = create_model()
    model.learn(EVENTS)
    future, _ = start_slow_read(lambda: model.evaluate(TEST_EVENTS))
    model.delete()
    with pytest.raises(lexome.NotFoundError):
        future.result(60)


def test_changes_overtake_queued_reads(server, create_model):
    writer = server.registry.call_with_model(create_model().name, lambda model: model.writer)
    started = threading.Event()
    released = threading.Event()
    order = []

    def block_writer():
        started.set()
        released.wait(60)

    writer.submit(block_writer, is_read=True)
    assert started.wait(60)
    jobs = [writer.submit(lambda: order.append("read"), is_read=True) for _ in range(3)]
    jobs.append(writer.submit(lambda: order.append("change")))
    released.set()
    for job in jobs:
        job.result(60)
    assert order == ["change", "read", "read", "read"]
