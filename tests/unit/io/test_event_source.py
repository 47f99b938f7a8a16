"""The event source that `lexome.read` returns: its notes, resuming, error locations and memory use."""

import tracemalloc
from collections import Counter

import pytest

import lexome
from event_samples import SAMPLE_TABLE


@pytest.mark.parametrize(
    ("contents", "reason"),
    [("", "no lines"), ("Cues,Outcomes\n", "only a header"), ("... !\n", "no words"), ("a\tA\t0\n", "frequency is 0")],
)
def test_notes_explain_file_without_events(write_file, create_model, contents, reason):
    source = lexome.read(write_file(contents, "a.txt"), epochs=10**12)
    assert create_model().learn(source).learned == 0
    assert "no events" in source.notes()[-1]
    assert reason in source.notes()[-1]


def test_resume_requires_the_same_options(write_file, create_model):
    model = create_model()
    path = write_file(SAMPLE_TABLE)
    model.learn(lexome.read(path, shuffle=1))
    assert model.learn(lexome.read(path, shuffle=1), resume=True).resumed == 3
    with pytest.raises(lexome.InvalidInputError, match="changed"):
        model.learn(lexome.read(path, shuffle=2), resume=True)


def test_event_rejected_by_server_is_reported_with_file_and_line(write_file, create_model):
    first_path = write_file(SAMPLE_TABLE, "first.tab")
    second_path = write_file(f"cues\toutcomes\na\tA\t5\n\n{'x' * 5000}\tB\n", "second.tab")
    for method in create_model().learn, create_model().evaluate:
        with pytest.raises(lexome.InvalidInputError, match=r"second\.tab, line 4: event 7: cues"):
            method(lexome.read(first_path, second_path, start=2))


@pytest.mark.parametrize(
    ("header", "template", "file_name", "options"),
    [
        ("cues,outcomes\n", "a_b,A\n", "a.csv", {}),
        ("", "Mary died. ", "a.txt", {}),
        ("", "a b c\n", "a.txt", {"unit": "window"}),
    ],
)
def test_memory_does_not_grow_with_file_size(write_file, monkeypatch, header, template, file_name, options):
    monkeypatch.setattr("lexome.io.sources._CHUNK_LENGTH", 500)
    line = template.replace("a", "a" * 300)

    def measure_peak_bytes(line_count):
        source = lexome.read(write_file(header + line * line_count, file_name), **options)
        tracemalloc.start()
        assert Counter(map(type, source))[tuple] >= line_count
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(10)  # performs the lazy imports
    assert measure_peak_bytes(6000) - measure_peak_bytes(2000) < 4000 * len(line) / 4
