"""The format `text`: events from sentences, lines, windows of words, or words with their neighbours.

The text is first divided into segments (sentences, lines or documents), and no event crosses a segment boundary. A
segment is streamed as a series of fragments, so memory does not grow with its length.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from operator import itemgetter

import regex

from lexome.io.options import ReaderOptions
from lexome.io.sources import LineReader, Record
from lexome_protos.errors import InvalidInputError, LexomeError
from lexome_protos.text_encoding import tokenize_words

_Fragment = tuple[int, int, list[str]]  # the index of a segment, a line number, and consecutive words of that segment
_Utterance = tuple[int, list[str]]  # a line number, and the words of one event
_OutcomeEncoder = Callable[[str], bytes]  # converts a word to its NUL-separated outcome labels

_MAX_UNSPLIT_WORDS = 8  # a clause of this length is never split, as in section 3.2 of the paper
_MAX_CLAUSE_WORDS = 200  # bounds the events of text without punctuation
_MAX_WRAPPED_LINE_LENGTH = 120
_MAX_CARRIED_WORD_LENGTH = 1000  # a longer word may be split at a chunk boundary
_OUTCOME_CACHE_SIZE = 2**18  # words

_END_OF_DOCUMENT = regex.compile(r"---end\.of\.document---", regex.IGNORECASE)  # pyndl's marker
_ABBREVIATIONS = "Mr|Mrs|Ms|Dr|Prof|St|Sr|Jr|Mt|Mme|Mlle|Messrs|Rev|Capt|Col|Gen|vs|cf|Nr|Hr|Fr"
_CLOSING_PUNCTUATION = r"""[\p{Pe}\p{Pf}\p{Pi}"'_*]*"""
_FULL_WIDTH_TERMINATORS = r"\u3002\uff01\uff1f"  # these end a sentence without a following space
_IDEOGRAPHIC_FULL_STOP = "\u3002"
# Excludes the full stop of an abbreviation, an initial, or a form such as "e.g."
_FULL_STOP = rf"\.(?<!\b(?:{_ABBREVIATIONS}|[A-HJ-Z]|\p{{L}}\.\p{{L}})\.)"
_SENTENCE_END = regex.compile(
    rf"(?:{_FULL_STOP}|[^\P{{Sentence_Terminal}}.]){_CLOSING_PUNCTUATION}(?=\s|$)|[{_FULL_WIDTH_TERMINATORS}]"
)
_SENTENCE_TERMINATOR = regex.compile(r"\p{Sentence_Terminal}")
_HAN_CHARACTER_OR_OTHER_RUN = regex.compile(r"\p{Han}\p{M}*|\P{Han}+")


def read_records(lines: LineReader, options: ReaderOptions) -> Iterator[Record]:
    """Yield a record for each `options.unit` of the text.

    Raises:
        InvalidInputError: A line is not in the file's encoding, or the lemma language is not supported.
        LexomeError: Lemmas are requested, but simplemma is not installed.
    """
    if lines.sample_lines():
        lines.source.empty_reason = "it has no words"
    encode_outcomes = _create_outcome_encoder(options)
    segment_type = options.unit if options.unit in ("sentence", "line") else options.context
    if segment_type == "sentence":
        all_fragments = _iter_sentence_fragments(lines)
    else:
        all_fragments = _iter_document_fragments(lines, split_at_lines=segment_type == "line")
    split_words = set(tokenize_words(options.split_words.lower())) if options.unit == "sentence" else None
    for _, fragments in groupby(all_fragments, itemgetter(0)):
        if options.unit == "neighbours":
            yield from _iter_neighbour_records(fragments, options, encode_outcomes)
        elif options.unit == "window":
            yield from _iter_text_records(_iter_windows(fragments, options.window_size), options, encode_outcomes)
        else:
            yield from _iter_text_records(_iter_clauses(fragments, split_words), options, encode_outcomes)


def _iter_text_records(
    utterances: Iterable[_Utterance], options: ReaderOptions, encode_outcomes: _OutcomeEncoder
) -> Iterator[Record]:
    """Yield events that have an utterance's text as their input and its words as their outcomes."""
    for line_number, words in utterances:
        text = " ".join(words)
        if options.lemma_language or options.keep_case or not text.isascii():
            outcomes = b"\0".join(map(encode_outcomes, words))
        else:  # a faster equivalent
            outcomes = text.lower().encode().replace(b" ", b"\0")
        yield (b"", 0, None, outcomes, outcomes.count(0) + 1, None, text), 1, line_number


def _iter_valid_chunks(lines: LineReader) -> Iterator[tuple[int, str]]:
    """Yield each correctly decoded line with its number. A long line is yielded in chunks that end between words."""
    line_number = 1
    partial_word = ""
    for chunk in lines.iter_chunks():
        text = partial_word + chunk
        partial_word = ""
        if not text.endswith("\n"):
            word_start = text.rfind(" ", -_MAX_CARRIED_WORD_LENGTH) + 1
            if word_start:
                partial_word = text[word_start:]
                text = text[:word_start]
        if _validate_chunk(lines, line_number, text):
            yield line_number, text
        line_number += text.endswith("\n")
    if partial_word and _validate_chunk(lines, line_number, partial_word):
        yield line_number, partial_word


def _validate_chunk(lines: LineReader, line_number: int, text: str) -> bool:
    """Return whether `text` was decoded correctly, and report its line as invalid if not."""
    decoding_error = lines.source.find_decoding_error(text)
    if decoding_error:
        lines.source.report_invalid_line(line_number, decoding_error)
    return decoding_error is None


def _iter_document_fragments(lines: LineReader, split_at_lines: bool) -> Iterator[_Fragment]:
    """Yield fragments whose segments end at a document marker, and also at each line break if `split_at_lines`."""
    segment_index = 0
    for line_number, text in _iter_valid_chunks(lines):
        for part_index, part in enumerate(_END_OF_DOCUMENT.split(text) if "---" in text else [text]):
            segment_index += part_index > 0
            yield segment_index, line_number, tokenize_words(part)
        if split_at_lines and text.endswith("\n"):
            segment_index += 1
            # Starting the next segment completes this line's event before a pipe delivers the next line.
            yield segment_index, line_number, []


def _iter_sentence_fragments(lines: LineReader) -> Iterator[_Fragment]:
    """Yield fragments whose segments are sentences."""
    sample = lines.sample_lines(wait_for_pipe=True)
    is_hard_wrapped = _is_hard_wrapped(sample)
    is_capitalized = _are_sentences_capitalized(sample)
    segment_index = 0
    follows_terminator = False
    for line_number, text in _iter_valid_chunks(lines):
        punctuated_text = _END_OF_DOCUMENT.sub(_IDEOGRAPHIC_FULL_STOP, text) if "---" in text else text
        for part_index, part in enumerate(_SENTENCE_END.split(punctuated_text)):
            follows_terminator |= part_index > 0
            words = tokenize_words(part)
            if words:
                # In capitalized text, a lower-case word continues the sentence, as in: "No!" she said.
                if follows_terminator and not (is_capitalized and words[0][0].islower()):
                    segment_index += 1
                follows_terminator = False
                yield segment_index, line_number, words
        if text.endswith("\n") and (not is_hard_wrapped or text.isspace()):
            segment_index += 1


def _is_hard_wrapped(sample: list[str]) -> bool:
    """Return whether line breaks can occur inside sentences: at least 10% of lines end one, and at most 5% are long."""
    punctuated_line_count = sum(bool(_SENTENCE_TERMINATOR.search(line)) for line in sample)
    long_line_count = sum(len(line) > _MAX_WRAPPED_LINE_LENGTH for line in sample)
    return 10 * punctuated_line_count >= len(sample) and 20 * long_line_count <= len(sample)


def _are_sentences_capitalized(sample: list[str]) -> bool:
    """Return whether at least half of the sentences in `sample` start with an upper-case letter."""
    sentences = map(tokenize_words, _SENTENCE_END.split(" ".join(sample)))
    initials = [words[0][0] for words in sentences if words]
    return 2 * sum(map(str.isupper, initials)) >= len(initials)


def _iter_clauses(fragments: Iterable[_Fragment], split_words: set[str] | None) -> Iterator[_Utterance]:
    """Yield the clauses of one segment, or the whole segment if `split_words` is None.

    A clause of more than `_MAX_UNSPLIT_WORDS` words ends before any of `split_words`, or at `_MAX_CLAUSE_WORDS`.
    """
    words: list[str] = []
    clause_line_number = 0
    for _, line_number, new_words in fragments:
        if not words:
            clause_line_number = line_number
        scanned_count = len(words)
        words += new_words
        if split_words is None:
            continue
        clause_start = 0
        for index in range(max(scanned_count, _MAX_UNSPLIT_WORDS + 1), len(words)):
            length = index - clause_start
            if length > _MAX_UNSPLIT_WORDS and (words[index].lower() in split_words or length >= _MAX_CLAUSE_WORDS):
                yield clause_line_number, words[clause_start:index]
                clause_line_number = line_number
                clause_start = index
        del words[:clause_start]
    if words:
        yield clause_line_number, words


def _iter_windows(fragments: Iterable[_Fragment], window_size: int) -> Iterator[_Utterance]:
    """Yield the sliding windows of one segment, with partial ones at both ends as in pyndl: A, AB, ABC, BCD, CD, D."""
    words: list[str] = []
    line_number = 0
    for _, line_number, new_words in fragments:
        carried_count = len(words)
        words += new_words
        for end in range(carried_count + 1, len(words) + 1):
            yield line_number, words[end - window_size if end > window_size else 0 : end]
        del words[:-window_size]
    for start in range(1, len(words)):
        yield line_number, words[start:]


def _iter_neighbour_records(
    fragments: Iterable[_Fragment], options: ReaderOptions, encode_outcomes: _OutcomeEncoder
) -> Iterator[Record]:
    """Yield an event for each word of one segment, with its neighbours as the cues and the word as the outcome."""
    before_count = options.neighbours_before
    after_count = options.neighbours_after
    # The buffered words, in both forms. Events have been yielded for those before `start`.
    cues: list[bytes] = []
    outcomes: list[bytes] = []
    start = 0
    line_number = 0
    for fragment in chain(fragments, [None]):
        if fragment is None:
            stop = len(cues)
        else:
            _, line_number, new_words = fragment
            text = " ".join(new_words)
            cues += (text if options.keep_case else text.lower()).encode().split()
            outcomes += map(encode_outcomes, new_words)
            stop = max(start, len(cues) - after_count)  # the last words' neighbours are in the next fragment
        event_cues = _collect_neighbours(cues, range(start, stop), before_count, after_count)
        event_outcomes = outcomes[start:stop]
        outcome_counts = [labels.count(0) + 1 for labels in event_outcomes]
        cue_fields = (map(b"\0".join, event_cues), map(len, event_cues), repeat(None))
        events = zip(*cue_fields, event_outcomes, outcome_counts, repeat(None), repeat(""))
        yield from zip(events, repeat(1), repeat(line_number))
        discarded_count = max(0, stop - before_count)
        del cues[:discarded_count]
        del outcomes[:discarded_count]
        start = stop - discarded_count


def _collect_neighbours(
    words: list[bytes], indices: range, before_count: int, after_count: int
) -> list[Sequence[bytes]]:
    """Return, for each of `indices`, up to `before_count` preceding and `after_count` following items of `words`."""

    def slice_neighbours(start: int, stop: int) -> list[Sequence[bytes]]:
        return [
            words[max(0, index - before_count) : index] + words[index + 1 : index + 1 + after_count]
            for index in range(start, stop)
        ]

    # Interior words have all their neighbours, and zipping shifted copies is much faster than slicing for each word.
    interior_start = max(indices.start, before_count)
    interior_stop = min(indices.stop, len(words) - after_count)
    if interior_start >= interior_stop or not before_count + after_count:
        return slice_neighbours(indices.start, indices.stop)
    shifted_copies = [
        words[interior_start + offset : interior_stop + offset]
        for offset in range(-before_count, after_count + 1)
        if offset
    ]
    return [
        *slice_neighbours(indices.start, interior_start),
        *zip(*shifted_copies, strict=True),
        *slice_neighbours(interior_stop, indices.stop),
    ]


def _create_outcome_encoder(options: ReaderOptions) -> _OutcomeEncoder:
    """Return a cached encoder. Chinese and Japanese do not mark word boundaries, so each Han character is a label."""
    lemmatize = _create_lemmatizer(options.lemma_language) if options.lemma_language else str

    @functools.lru_cache(_OUTCOME_CACHE_SIZE)
    def encode_outcomes(word: str) -> bytes:
        joined_labels = "\0".join(map(lemmatize, _HAN_CHARACTER_OR_OTHER_RUN.findall(word)))
        return (joined_labels if options.keep_case else joined_labels.lower()).encode()

    return encode_outcomes


def _create_lemmatizer(language: str) -> Callable[[str], str]:
    try:
        import simplemma
    except ImportError:
        raise LexomeError(
            'lemmas need simplemma: install Lexome with the extra "lemmas", or simplemma itself'
        ) from None
    try:
        simplemma.lemmatize("a", language)
    except ValueError:
        raise InvalidInputError(
            f"lemmas must be a supported language code, such as en, de or fr, got {language!r}"
        ) from None
    return functools.partial(simplemma.lemmatize, lang=language)
