"""The indices and ids that the labels of a decoded batch get."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.model.vocabulary import Vocabulary
from lexome_server.rpc.batch_decoding import decode_batch


@given(st.lists(st.lists(st.text("ab€", min_size=1, max_size=12), max_size=8), min_size=1, max_size=6))
def test_decoding_distinguishes_labels_and_counts_their_repeats(cue_lists):
    message = pb.Batch(events=[pb.Event(cues=cues) for cues in cue_lists])
    batch, error = decode_batch(message, lexome.Settings(duplicates="count"), 0)
    assert error is None
    rows = batch.cues.rows
    entries_by_event = np.split(np.arange(len(rows.local_indices)), rows.indptr[1:-1])
    for cues, entries in zip(cue_lists, entries_by_event, strict=True):
        labels = batch.cues.get_labels(rows.get_column_indices()[entries])
        expected = [(cue, cues.count(cue)) for cue in dict.fromkeys(cues)]
        assert list(zip(labels, rows.values[entries], strict=True)) == expected


@given(st.lists(st.lists(st.text("abé\U0001f600", min_size=1, max_size=12), max_size=40), max_size=12))
def test_a_vocabulary_assigns_the_same_ids_as_a_dict(label_lists):
    vocabulary = Vocabulary()
    ids_by_label = {}
    for labels in label_lists:
        batch, _ = decode_batch(pb.Batch(events=[pb.Event(cues=[label]) for label in labels]), lexome.Settings(), 0)
        expected_ids = [ids_by_label.get(label, -1) for label in labels]
        assert vocabulary.find_ids([*labels, "", "a\0b"]).tolist() == [*expected_ids, -1, -1]
        rows, new_labels = vocabulary.encode_with_new_labels(batch.cues)
        vocabulary.extend(new_labels)
        expected_ids = [ids_by_label.setdefault(label, len(ids_by_label)) for label in labels]
        assert rows.get_column_indices().tolist() == expected_ids
    assert vocabulary.labels == list(ids_by_label)
