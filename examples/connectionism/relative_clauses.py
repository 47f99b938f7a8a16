"""Training events and metrics for Elman's (1991, 1993) network, on sentences with relative clauses."""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from materials.elman import AGREEMENT_TEMPLATES, VERBS_BY_NUMBER, WORD_CLASSES, WORDS, build_relative_clause_grammar
from study import compute_outputs, compute_row_cosines

NETWORK_SETTINGS = {
    "kind": "srn",
    "hidden": [10, 70, 10],
    "loss": "cross-entropy",
    "eta": 0.05,
    "momentum": 0,
    "spread": 1,
}
FULL_COMPLEX_FRACTION = 0.75  # the fraction of sentences with a relative clause in the full language


def generate_events(study, complex_fraction, rng, epoch_count=5):
    """Return next-word events for `epoch_count` passes over 10,000 new sentences, without context resets."""
    grammar = build_relative_clause_grammar(complex_fraction)
    words = grammar.sample_words(study.scale_count(10_000, minimum=20), rng)
    return list(pairwise([word] for word in [".", *words])) * epoch_count


def predict_words(model, sentences):
    """Return the model's outputs just before each word of `sentences`, with shape (words, len(WORDS))."""
    words = [word for sentence in sentences for word in sentence]
    return compute_outputs(model.classify_sequence, [[word] for word in [".", *words[:-1]]], WORDS)


class AgreementProbe(NamedTuple):
    """A sentence in which every noun between the subject and the main verb has the other grammatical number."""

    template_name: str
    subject_number: str
    sentence: list


def sample_probe(template_name, subject_number, other_number, rng):
    symbols = AGREEMENT_TEMPLATES[template_name].format(subject=subject_number, other=other_number).split()
    sentence = [rng.choice(WORD_CLASSES.get(symbol, symbol).split()) for symbol in symbols]
    return AgreementProbe(template_name, subject_number, sentence)


class EvaluationSet:
    """New sentences of the full language with their true next-word probabilities, and agreement probes."""

    def __init__(self, study):
        rng = random.Random(-1)
        grammar = build_relative_clause_grammar(FULL_COMPLEX_FRACTION)
        self._sentences = [grammar.sample_sentence(rng) for _ in range(study.scale_count(500, minimum=20))]
        self._true_probabilities = np.array(
            [
                [probabilities[word] for word in WORDS]
                for sentence in self._sentences
                for probabilities in grammar.iter_word_probabilities(sentence)
            ]
        )
        self._probes = [
            sample_probe(template_name, subject_number, other_number, rng)
            for _ in range(study.scale_count(50))
            for template_name in AGREEMENT_TEMPLATES
            for subject_number, other_number in [("1", "2"), ("2", "1")]
        ]
        rng.shuffle(self._probes)

    def compute_metrics(self, model):
        """Return the mean cosine of the outputs with the true probabilities, and each template's agreement accuracy."""
        cosines = compute_row_cosines(predict_words(model, self._sentences), self._true_probabilities)
        return {"cosine": cosines.mean(), **self._compute_agreement_accuracies(model)}

    def _compute_agreement_accuracies(self, model):
        """Return, by template, how often the verbs with the subject's number have the larger summed output."""
        sentences = [probe.sentence for probe in self._probes]
        main_verb_indices = np.cumsum(list(map(len, sentences))) - 2
        outputs = predict_words(model, sentences)[main_verb_indices]
        singular_sums = outputs @ np.isin(WORDS, VERBS_BY_NUMBER["1"])
        plural_sums = outputs @ np.isin(WORDS, VERBS_BY_NUMBER["2"])
        correct_flags = {template_name: [] for template_name in AGREEMENT_TEMPLATES}
        for probe, predicts_singular in zip(self._probes, singular_sums > plural_sums, strict=True):
            correct_flags[probe.template_name].append(predicts_singular == (probe.subject_number == "1"))
        return {template_name: np.mean(flags) for template_name, flags in correct_flags.items()}
