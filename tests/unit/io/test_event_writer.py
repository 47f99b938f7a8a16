"""Writing of events with `lexome.write`."""

import pytest

import lexome
from event_samples import SAMPLE_EVENTS, SAMPLE_TABLE


@pytest.mark.parametrize("file_name", ["out.tab.gz", "out.jsonl.xz", "out.tab"])
def test_written_events_produce_the_same_model(create_model, tmp_path, file_name):
    original_events = [("Mary, Mary", ["A", "A"]), *SAMPLE_EVENTS, ([], ["B"])]
    settings = {"ngrams": [2, 3], "duplicates": "count"}
    assert lexome.write(original_events, tmp_path / file_name, **settings) == 5
    list_model = create_model(**settings)
    list_model.learn(original_events)
    file_model = create_model(**settings)
    file_model.learn(lexome.read(tmp_path / file_name))
    assert list_model.weights().equals(file_model.weights())


@pytest.mark.parametrize("event", [(["new_york"], []), ({"a": 0.5}, [])], ids=["underscore", "value"])
def test_event_unsupported_by_pyndl_is_rejected_and_previous_file_is_kept(write_file, event):
    path = write_file(SAMPLE_TABLE)
    with pytest.raises(lexome.InvalidInputError, match=r"event 1.*JSON Lines"):
        lexome.write([event], path)
    assert path.read_text() == SAMPLE_TABLE
    assert list(path.parent.iterdir()) == [path]
