"""One small event table, and the events that it contains."""

from oracle import parse_events

SAMPLE_TABLE = "cues\toutcomes\na_b\tA\nNA_bär\t007_null\nc\t\n"
SAMPLE_EVENTS = parse_events("a b -> A", "NA bär -> 007 null", "c ->")
