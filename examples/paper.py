"""Reproduce Tables 2 and 3 and Figures 1 to 4 of Sering, Milin and Baayen (2018) on any corpus.

python examples/paper.py CORPUS --out DIRECTORY [--ratings MEN] [--decisions TIMES] [--held-out TEXT --lemmas en]

The corpus is an event file with letter trigrams as cues and lemmas as outcomes. The tables are printed, and saved as
CSV files in the output directory together with the figures. This script requires the extra "plot".
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict, deque
from itertools import islice
from pathlib import Path

import pandas
from matplotlib.figure import Figure

import lexome
from lexome import plots
from lexome.datasets import working_example

METRICS = ["hamming", "jaccard", "precision", "recall"]
SCORE_TYPES = ["activation", "solved"]  # the paper's a and p′
PLOTTED_OUTCOMES = {
    "John kicked the bucket": ["KICK", "BUCKET", "DIE"],
    "Bill ate the apple pie": ["APPLE", "APPLEPIE"],
}
LEXICAL_MEASURES = [
    "activation",
    "solved",
    "activation_rank",
    "prior_l1",
    "prior_l2",
    "activation_diversity_l1",
    "activation_diversity_l2",
]
EVALUATION_EVENT_COUNT = 1000
SAMPLES_PER_WORD = 2


class Corpus:
    """An event file, and the subsets of it that one scan collects.

    Attributes:
        events: All events. Each iteration reads the file again.
        first_events: The first EVALUATION_EVENT_COUNT events.
        last_events: The last EVALUATION_EVENT_COUNT events.
        words: The `word_count` most frequent outcomes.
        event_by_word: One random event for each of `words`.
        sampled_events: Up to SAMPLES_PER_WORD random events for each of `words`, in corpus order.
    """

    def __init__(self, path, word_count):
        self.events = lexome.read(path)
        self.first_events = list(islice(self.events, EVALUATION_EVENT_COUNT))
        self.last_events = deque(maxlen=EVALUATION_EVENT_COUNT)
        outcome_counts = Counter()
        reservoirs = defaultdict(list)
        rng = random.Random(0)
        for event_index, event in enumerate(self.events):
            _, outcomes = event
            self.last_events.append(event)
            outcome_counts.update(outcomes)
            for outcome in outcomes:
                update_reservoir(reservoirs[outcome], (event_index, event), outcome_counts[outcome], rng)
        del outcome_counts["HAPAX"]
        self.words = [word for word, _ in outcome_counts.most_common(word_count)]
        self.event_by_word = {word: reservoirs[word][0][1] for word in self.words}
        events_by_index = {index: event for word in self.words for index, event in reservoirs[word]}
        self.sampled_events = [events_by_index[index] for index in sorted(events_by_index)]


def update_reservoir(reservoir, item, item_count, rng):
    """Keep `reservoir` a uniform sample of SAMPLES_PER_WORD of the `item_count` items so far. `item` is the last."""
    if item_count <= SAMPLES_PER_WORD:
        reservoir.append(item)
        return
    index = int(rng.random() * item_count)
    if index < SAMPLES_PER_WORD:
        reservoir[index] = item


class ResultWriter:
    def __init__(self, output_directory):
        self.output_directory = output_directory
        output_directory.mkdir(parents=True, exist_ok=True)

    def write_table(self, name, table):
        """Save the DataFrame `table` as NAME.csv, and print it."""
        table.to_csv(self.output_directory / f"{name}.csv")
        print(f"\n{name}\n{table.to_string(float_format='{:.5g}'.format)}", flush=True)

    def write_figure(self, name, figure):
        figure.savefig(self.output_directory / f"{name}.png", dpi=130)


def record_learning_curves(model, events, interval, score_types):
    """Learn `events`, and return the scores of PLOTTED_OUTCOMES after every `interval` events."""
    all_outcomes = [outcome for outcomes in PLOTTED_OUTCOMES.values() for outcome in outcomes]
    rows = model.watch(events, inputs=list(PLOTTED_OUTCOMES), outcomes=all_outcomes, every=interval, scores=score_types)
    pairs = zip(rows["input"], rows["outcome"], strict=True)
    return rows[[outcome in PLOTTED_OUTCOMES[text] for text, outcome in pairs]]


def run_working_example(client, writer):
    """Write Figure 1, and return the left half of Table 2."""
    long_run_model = client.create("table-1-times-10", eta=0.01, eta_d=0.01)
    long_run_curves = record_learning_curves(long_run_model, working_example(times=10), 10, ["prediction"])
    long_run_curves = long_run_curves.assign(scores="prediction, ten times the events")
    model = client.create("table-1-times-1", eta=0.01, eta_d=0.01)
    events = working_example()
    curves = record_learning_curves(model, events, 1, ["activation", "prediction"])
    writer.write_figure("figure-1", plots.curves(pandas.concat([curves, long_run_curves])))
    model.solve(events)
    return model.evaluate(events, scores=["activation", "prediction", "solved"]).to_pandas()


def evaluate_utterances(model, corpus, writer, working_example_table, held_out_events):
    """Write Table 2 and Figure 2. `held_out_events` may be None."""
    test_sets = {"last 1,000": corpus.last_events, "first 1,000": corpus.first_events}
    if held_out_events is not None:
        test_sets["held out"] = held_out_events
    evaluations = {name: model.evaluate(events, scores=SCORE_TYPES) for name, events in test_sets.items()}
    tables = {"working example": working_example_table}
    tables |= {name: evaluation.to_pandas() for name, evaluation in evaluations.items()}
    columns = [*METRICS, "median_intruders", "events", "out_of_vocabulary"]
    writer.write_table("table-2", pandas.concat(tables, names=["events"])[columns])
    writer.write_figure("figure-2", plots.intruders(evaluations["first 1,000"]))


def evaluate_isolated_words(model, corpus, writer):
    """Write Table 3, and Figure 3 if any word has intruders."""
    evaluations = model.evaluate_words(corpus.words, scores=SCORE_TYPES, per_event=True)
    writer.write_table("table-3", evaluations.to_pandas()[[*METRICS, "median_intruders", "events"]])

    # A stratified sample: ten words for each intruder count from 1 to 9, and ten words with more intruders.
    strata = evaluations["solved"].rows["intruders"].clip(upper=10).set_axis(corpus.words)
    words = strata[strata > 0].sample(frac=1, random_state=0).groupby(strata).head(10).index.tolist()
    if not words:
        return
    utterance_rows = model.measures([corpus.event_by_word[word] for word in words], scores=SCORE_TYPES)
    pairs = zip(utterance_rows["event"], utterance_rows["outcome"], strict=True)
    is_sampled_word = [outcome == words[event_number - 1] for event_number, outcome in pairs]
    rows_by_context = {"word": model.measures(words, scores=SCORE_TYPES), "utterance": utterance_rows[is_sampled_word]}
    writer.write_figure("figure-3", plot_context_effect(rows_by_context))


def plot_context_effect(rows_by_context):
    """Return box plots of the words' scores and intruder counts, for each context and score type."""
    labels = []
    scores = []
    ranks = []
    for context, rows in rows_by_context.items():
        for score_type in SCORE_TYPES:
            labels.append(f"{score_type}\n{context}")
            scores.append(rows[score_type])
            ranks.append(rows[f"{score_type}_intruders"] + 1)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.boxplot(scores, tick_labels=labels)
    right.boxplot(ranks, tick_labels=labels)
    left.set(ylabel="the word's score")
    right.set(ylabel="intruders + 1", yscale="log")
    return figure


def evaluate_similarity(model, corpus, writer, ratings_path, rating_column):
    """Write the rank correlation of the model's similarities with human ratings, and Figure 4."""
    pairs = lexome.read_table(ratings_path, columns=["word1", "lemma1"])
    tables = {
        score_type: model.space(corpus.sampled_events, scores=score_type).similarity(pairs)
        for score_type in SCORE_TYPES
    }
    summary = {
        score_type: {
            "events": len(corpus.sampled_events),
            "pairs": table["correlation"].count(),
            "spearman": table["correlation"].corr(table[rating_column].astype(float), "spearman"),
        }
        for score_type, table in tables.items()
    }
    writer.write_table("similarity", pandas.DataFrame.from_dict(summary, "index"))
    pair_count = summary["solved"]["pairs"]
    if pair_count < 2:
        print(f"\nFigure 4 requires at least 2 rated pairs whose words are in the corpus, got {pair_count}.")
        return
    writer.write_figure("figure-4", plots.similarity(tables["solved"], rating_column))


def evaluate_lexical_decision(model, writer, latencies_path, latency_column):
    """Write the words' measures, and the rank correlation of each of LEXICAL_MEASURES with the latencies."""
    rows = model.measures(lexome.read_table(latencies_path), scores=SCORE_TYPES)
    rows.to_csv(writer.output_directory / "measures.csv", index=False)
    measures = rows[LEXICAL_MEASURES]
    correlations = measures.corrwith(rows[latency_column].astype(float), method="spearman")
    writer.write_table("lexical-decision", pandas.DataFrame({"spearman": correlations, "words": measures.count()}))


def evaluate_pruning(model, corpus, writer):
    """Write the number of remaining weights and the accuracy at several pruning thresholds."""
    rows = {}
    for threshold in 0.5, 0.1, 0.01, 0.001:
        pruned = model.prune(corpus.last_events, threshold=threshold)
        rows[threshold] = {
            "weights": pruned.kept,
            "positive": (pruned.weights["weight"] > 0).sum(),
            "jaccard": pruned.evaluations["pruned"].jaccard,
        }
    writer.write_table("pruning", pandas.DataFrame.from_dict(rows, "index").rename_axis("threshold"))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--eta", type=float, default=0.001, help="the learning rate of W")
    parser.add_argument("--words", type=int, default=8866, help="the number of frequent words to test in isolation")
    parser.add_argument("--ratings", type=Path, help="a table of similarity ratings, with word1 and word2 or lemmas")
    parser.add_argument("--rating-column", default="score")
    parser.add_argument("--decisions", type=Path, help="a table of lexical decision latencies, with the column word")
    parser.add_argument("--time-column", default="rt_young")
    parser.add_argument("--held-out", type=Path, help="raw text for evaluation only")
    parser.add_argument("--lemmas", metavar="LANGUAGE", help="lemmatize the held-out text in this language, such as en")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    writer = ResultWriter(arguments.out)
    corpus = Corpus(arguments.corpus, arguments.words)
    with tempfile.TemporaryDirectory(dir=arguments.out) as data_directory, lexome.open(data_directory) as client:
        working_example_table = run_working_example(client, writer)
        model = client.create("corpus", eta=arguments.eta, eta_d=0)
        model.learn(corpus.events)
        print(model.solve(corpus.events))
        held_out_events = lexome.read(arguments.held_out, lemmas=arguments.lemmas) if arguments.held_out else None
        evaluate_utterances(model, corpus, writer, working_example_table, held_out_events)
        evaluate_isolated_words(model, corpus, writer)
        evaluate_pruning(model, corpus, writer)
        if arguments.ratings:
            evaluate_similarity(model, corpus, writer, arguments.ratings, arguments.rating_column)
        else:
            print("\nFigure 4 requires --ratings.")
        if arguments.decisions:
            evaluate_lexical_decision(model, writer, arguments.decisions, arguments.time_column)


if __name__ == "__main__":
    main()
