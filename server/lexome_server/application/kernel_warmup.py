"""Compilation of the ndl kernels, or loading them from the cache, before any client has to wait for it.

The kernels of the other kinds and of the analyses are compiled in their first call, which does not block other clients.
"""

from itertools import product

from lexome_protos.rules import Cutoff, ExpectedRank
from lexome_protos.settings import Settings
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis.evaluation import EvaluationOptions, MetricAccumulator
from lexome_server.inference.scoring import get_scorer
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.model.model_state import ModelState
from lexome_server.model.sequence_contexts import DefaultSequenceKey
from lexome_server.rpc.batch_decoding import decode_batch
from lexome_server.runtime.maintenance_scheduler import flush_pending_updates

_OUTCOME_COUNT = 32  # with one true outcome among this many, ranking uses its code path for large models


def warm_up_kernels() -> None:
    """Learn, evaluate and read a small in-memory model with each dtype and each learning algorithm."""
    events = [pb.Event(text="warm", outcomes=[str(index)]) for index in range(_OUTCOME_COUNT)]
    batch, _ = decode_batch(pb.Batch(events=events), Settings(), 0)
    algorithms = [
        (0.001, Tuning()),  # dense updates of D
        (0.001, Tuning(min_outcomes_for_low_rank=0)),  # low-rank updates of D
        (0, Tuning()),  # W alone, with deferred events
    ]
    for dtype, (eta_d, tuning) in product(["float32", "float64"], algorithms):
        state = ModelState(Settings(dtype=dtype, eta_d=eta_d), LocalBackend(tuning))
        state.commit_batch(state.stage_batch(batch, DefaultSequenceKey()))
        for rule in Cutoff(), ExpectedRank():
            MetricAccumulator(EvaluationOptions(rule=rule)).add_batch(state, get_scorer(state, "prediction"), batch)
        flush_pending_updates(state)
        state.read_outcome_block("W", range(1), 1)  # compiles the kernels that a checkpoint uses
