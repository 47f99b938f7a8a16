"""Probabilistic context-free grammars: sampling sentences, and exact next-word probabilities."""

from collections import Counter
from functools import cache
from itertools import accumulate


class Grammar:
    """A probabilistic context-free grammar with the start symbol "S".

    Args:
        rules: Maps each nonterminal to {"space-separated symbols": weight}, or to a string of equally likely symbols.
            No production may be empty or left-recursive.
    """

    def __init__(self, rules):
        self._productions = {}
        for symbol, alternatives in rules.items():
            weights = dict.fromkeys(alternatives.split(), 1) if isinstance(alternatives, str) else alternatives
            total_weight = sum(weights.values())
            self._productions[symbol] = {
                tuple(expansion.split()): weight / total_weight for expansion, weight in weights.items() if weight
            }
        self._sampling_tables = {
            symbol: (list(probabilities), list(accumulate(probabilities.values())))
            for symbol, probabilities in self._productions.items()
        }
        self._get_leftmost_expansions = cache(self._compute_leftmost_expansions)

    def sample_sentence(self, rng):
        """Return the words of a random sentence. `rng` is a `random.Random`."""
        words = []
        stack = ["S"]
        while stack:
            symbol = stack.pop()
            if symbol in self._sampling_tables:
                expansions, cumulative_probabilities = self._sampling_tables[symbol]
                [expansion] = rng.choices(expansions, cum_weights=cumulative_probabilities)
                stack += reversed(expansion)
            else:
                words.append(symbol)
        return words

    def sample_words(self, sentence_count, rng):
        """Return the concatenated words of `sentence_count` random sentences."""
        return [word for _ in range(sentence_count) for word in self.sample_sentence(rng)]

    def iter_word_probabilities(self, sentence):
        """Yield, for each position in `sentence`, a Counter of every word's probability given the preceding words.

        Raises:
            ValueError: The grammar cannot generate a sentence that starts with `sentence`.
        """
        parses = {("S",): 1.0}  # maps the symbols that remain to be generated to their probability
        for word in sentence:
            word_probabilities = Counter()
            next_parses = Counter()
            for stack, parse_probability in parses.items():
                if not stack:
                    continue
                for (first_word, *remainder), probability in self._get_leftmost_expansions(stack[0]).items():
                    word_probabilities[first_word] += parse_probability * probability
                    if first_word == word:
                        next_parses[(*remainder, *stack[1:])] += parse_probability * probability
            if not next_parses:
                raise ValueError(f"the grammar does not allow {word!r} in {' '.join(sentence)!r}")
            yield word_probabilities
            parses = {stack: probability / word_probabilities[word] for stack, probability in next_parses.items()}

    def _compute_leftmost_expansions(self, symbol):
        """Return the probability of each symbol sequence that results from expanding `symbol` up to its first word."""
        if symbol not in self._productions:
            return {(symbol,): 1.0}
        expansions = Counter()
        for (first_symbol, *remainder), probability in self._productions[symbol].items():
            for prefix, prefix_probability in self._get_leftmost_expansions(first_symbol).items():
                expansions[(*prefix, *remainder)] += probability * prefix_probability
        return expansions
