"""The connectionist rules in their textbook form: dense, one event at a time, and with all labels declared first."""

import numpy as np

import lexome
from lexome_server.numerics.counter_rng import sample_uniform


def collect_labels(label_sets):
    """Return the distinct labels in order of first occurrence."""
    return list(dict.fromkeys(label for labels in label_sets for label in labels))


def to_dense_vector(active_labels, all_labels):
    """Return a vector over `all_labels`. `active_labels` maps labels to values, or lists those whose value is 1."""
    values = active_labels if isinstance(active_labels, dict) else dict.fromkeys(active_labels, 1.0)
    return np.array([values.get(label, 0.0) for label in all_labels])


def has_biases(settings):
    return bool(settings.hidden) or settings.units == "logistic"


def run_forward_pass(weights, settings, cue_vector, context):
    """Return two lists: each layer's inputs, with the bias last, and each layer's activations."""
    inputs = []
    activations = []
    for layer, layer_weights in enumerate(weights):
        layer_inputs = activations[-1] if layer else cue_vector
        if layer == settings.recurrent:
            layer_inputs = np.r_[layer_inputs, context]
        inputs.append(np.r_[layer_inputs, 1.0] if has_biases(settings) else layer_inputs)
        net_inputs = layer_weights @ inputs[-1]
        is_logistic = layer < len(settings.hidden) or settings.units == "logistic"
        activations.append(1 / (1 + np.exp(-net_inputs)) if is_logistic else net_inputs)
    return inputs, activations


class FeedforwardOracle:
    """The kinds delta, hebb, backprop and srn.

    With hidden layers, a label's weights are 0 and frozen until its first event.
    """

    def __init__(self, settings, events):
        self.settings = settings
        self.cues = collect_labels(cues for cues, _ in events)
        self.outcomes = self.cues if settings.auto else collect_labels(outcomes for _, outcomes in events)
        self._context_size = 0 if settings.recurrent is None else settings.hidden[settings.recurrent]
        sizes = [len(self.cues), *settings.hidden, len(self.outcomes)]
        self.weights = []
        for layer, unit_count in enumerate(sizes[1:]):
            context_size = self._context_size if layer == settings.recurrent else 0
            self.weights.append(np.zeros((unit_count, sizes[layer] + context_size + has_biases(settings))))
        self._velocities = [np.zeros_like(layer_weights) for layer_weights in self.weights]
        self._known_cues = set()
        self._known_outcomes = set()
        self._contexts = {}
        for layer, unit_count in enumerate(settings.hidden):
            for unit in range(unit_count):
                self._initialize_unit(layer, unit)

    def _sample_initial_weight(self, matrix_index, row, column):
        return self.settings.spread * sample_uniform(np.uint64(self.settings.seed), matrix_index, row, column)

    def _initialize_unit(self, layer, unit):
        """Assign all initial weights of a unit, except those from the cues."""
        dense_weights = self.weights[layer][unit, 0 if layer else len(self.cues) :]
        dense_weights[:] = [self._sample_initial_weight(layer + 1, index, unit) for index in range(len(dense_weights))]

    def _initialize_new_labels(self, cues, outcomes):
        hidden_sizes = self.settings.hidden
        if hidden_sizes:
            for cue_index in map(self.cues.index, set(cues) - self._known_cues):
                initial_weights = [self._sample_initial_weight(0, cue_index, unit) for unit in range(hidden_sizes[0])]
                self.weights[0][:, cue_index] = initial_weights
            for outcome in set(outcomes) - self._known_outcomes:
                self._initialize_unit(len(hidden_sizes), self.outcomes.index(outcome))
        self._known_cues.update(cues)
        self._known_outcomes.update(outcomes)

    def _get_context(self, event, contexts):
        """Return the context before `event`, and the number of events since it was reset."""
        context, steps_since_reset = contexts.get(event.sequence, (None, 0))
        if not steps_since_reset or event.reset or steps_since_reset >= (self.settings.window or np.inf):
            return np.full(self._context_size, 0.5), 0
        return context, steps_since_reset

    def _store_context(self, event, contexts, activations, steps_since_reset):
        if self._context_size:
            contexts[event.sequence] = (activations[self.settings.recurrent], steps_since_reset + 1)

    def compute_activations(self, events):
        """Return a matrix of shape (event_count, unit_count) for each layer, starting from the initial contexts."""
        contexts = {}
        activations_by_event = []
        for event in events:
            context, steps_since_reset = self._get_context(event, contexts)
            _, activations = run_forward_pass(
                self.weights, self.settings, to_dense_vector(event.cues, self.cues), context
            )
            activations_by_event.append(activations)
            self._store_context(event, contexts, activations, steps_since_reset)
        return [np.array(layer_activations) for layer_activations in zip(*activations_by_event, strict=True)]

    def learn_events(self, events):
        """Learn as one call of `Model.learn` does, and return the norm of each event's prequential error."""
        self._contexts.pop("", None)  # the unnamed sequence ends with its call
        return [self._learn_event(event) for event in events]

    def _learn_event(self, event):
        settings = self.settings
        cues, outcomes = event
        if settings.auto:
            outcomes = cues
        cue_vector = to_dense_vector(cues, self.cues)
        targets = to_dense_vector(outcomes, self.outcomes)
        context, steps_since_reset = self._get_context(event, self._contexts)
        _, activations = run_forward_pass(self.weights, settings, cue_vector, context)
        error_norm = np.linalg.norm(targets - activations[-1] * to_dense_vector(self._known_outcomes, self.outcomes))
        self._initialize_new_labels(cues, outcomes)

        inputs, activations = run_forward_pass(self.weights, settings, cue_vector, context)
        self._store_context(event, self._contexts, activations, steps_since_reset)
        outputs = activations[-1]
        deltas = targets if settings.kind == "hebb" else targets - outputs
        if settings.units == "logistic" and settings.loss == "squared":
            deltas = deltas * outputs * (1 - outputs)
        if settings.hidden:
            deltas = deltas * to_dense_vector(self._known_outcomes, self.outcomes)
        for layer, layer_weights in reversed(list(enumerate(self.weights))):
            velocities = settings.momentum * self._velocities[layer]
            velocities += settings.eta * (np.outer(deltas, inputs[layer]) - settings.decay * layer_weights)
            if layer:
                hidden = activations[layer - 1]
                deltas = hidden * (1 - hidden) * (deltas @ layer_weights)[: len(hidden)]
            layer_weights += velocities
            self._velocities[layer] = velocities if settings.momentum else 0 * velocities
        return error_norm


class CompetitiveOracle:
    """The kind competitive."""

    def __init__(self, settings, events):
        self.settings = settings
        self.cues = collect_labels(cues for cues, _ in events)
        self.weights = [np.zeros((settings.clusters, len(self.cues)))]
        self._win_counts = np.zeros(settings.clusters)
        self._tie_breakers = [sample_uniform(np.uint64(settings.seed), 0, 0, unit) for unit in range(settings.clusters)]

    def learn_events(self, events):
        """Learn `events`, and return each one's distance to the nearest unit before its own update."""
        settings = self.settings
        [weights] = self.weights
        distances = []
        for cues, _ in events:
            cue_vector = to_dense_vector(cues, self.cues)
            squared_distances = np.square(weights - cue_vector).sum(axis=1)
            distances.append(squared_distances.min() ** 0.5)
            if cues and settings.eta:
                costs = squared_distances * self._win_counts if settings.conscience else squared_distances
                winner = np.lexsort([self._tie_breakers, costs])[0]
                self._win_counts[winner] += 1
                rate = max(settings.eta, settings.conscience / self._win_counts[winner])
                weights[winner] += rate * (cue_vector - weights[winner])
        return distances


def create_oracle(settings, events):
    """Return the untrained oracle for `settings`, with the labels of `events`."""
    oracle_class = CompetitiveOracle if settings.kind == "competitive" else FeedforwardOracle
    return oracle_class(settings, events)


def generate_events(seed, event_count, cue_count=12, outcome_count=9):
    """Return random events in three sequences. New labels occur until late, and some events lack cues or outcomes."""
    generator = np.random.default_rng(seed)

    def sample_labels(event_index, prefix, label_count, max_size, min_value):
        used_count = min(label_count, 2 + 3 * label_count * event_index // (2 * event_count))
        shuffled_indices = generator.permutation(used_count)
        size = generator.choice(max_size + 1, p=[0.05, *[0.95 / max_size] * max_size])
        return {f"{prefix}{index}": generator.uniform(min_value, 1) for index in shuffled_indices[:size]}

    events = []
    for event_index in range(event_count):
        cues = sample_labels(event_index, "c", cue_count, max_size=4, min_value=-1)
        max_outcomes = 3 + 2 * outcome_count // event_count
        outcomes = sample_labels(event_index, "O", outcome_count, max_size=max_outcomes, min_value=0)
        sequence = str(generator.choice(["a", "b", ""]))
        events.append(lexome.Event(cues, outcomes, sequence, bool(generator.random() < 0.1)))
    return events


def get_all_weights(model):
    """Return the weight matrix of each layer of a `lexome.Model`."""
    return [model.weights(layer=layer).values for layer in range(len(model.info().settings.hidden) + 1)]
