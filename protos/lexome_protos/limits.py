"""The limits that a server enforces on requests. docs/server.md lists them for users."""

MAX_LABEL_BYTES = 4096  # in UTF-8
MAX_TEXT_LENGTH = 100_000  # characters in one event's text
MAX_LABELS_PER_EVENT = {"cue": 100_000, "outcome": 10_000}
MAX_ABSOLUTE_VALUE = 1e9  # of a rate, target or cue value; products of a few of them must be finite in float32
MAX_ID_LENGTH = 128  # characters in the name of a producer, source or sequence

MAX_NGRAM_SIZE = 10
MAX_READER_OPTIONS_LENGTH = 10_000  # characters in the setting `reading`
MAX_HIDDEN_LAYER_COUNT = 8
MAX_UNIT_COUNT = 10_000  # in a hidden layer, or in a competitive model
MAX_DEFAULT_SEQUENCE_COUNT = 10_000  # calls whose unnamed sequence a model can resume
MAX_CONTEXT_BYTES = 10**9  # for the named sequences of a model, or of a call that does not learn

MAX_BATCH_EVENT_COUNT = 65_536
MAX_BATCH_TEXT_LENGTH = 2_000_000  # characters in all texts of a batch
MAX_LIST_LENGTH = 1_000_000  # elements in any repeated field of a request that has no stricter limit
MAX_REQUEST_BYTES = 16 * 2**20
MAX_RESPONSE_BYTES = 256 * 2**20  # only one input's classification, and full settings, can exceed gRPC's default

MAX_SAMPLE_COUNT = 100_000  # random inputs for an expected-rank table
MAX_SAMPLED_CUE_COUNT = 25_000_000  # samples × cues in each

MAX_RANK_COUNT = 1000  # named intruders of an event, neighbours of an outcome, or dimensions of a vector
MAX_CURVE_COUNT = 100_000  # learning curves in one call
MAX_PRUNED_WEIGHT_COUNT = 20_000_000  # weights that pruning keeps

MAX_MODEL_COUNT = 10_000
MAX_PRODUCER_COUNT = 100_000  # in a model's producer table; producers with a source have a second, equal limit
