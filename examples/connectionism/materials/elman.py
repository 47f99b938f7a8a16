"""The languages of Elman's studies. The papers do not specify the production weights, which are chosen here."""

from materials.grammar import Grammar

# 1990, letters in words. The vocabulary is that of the paper's sample:
# "many years ago a boy and girl lived by the sea they played happily".
STORY_GRAMMAR = Grammar(
    {
        "S": {
            "SUBJECT VERB LOCATION": 2,
            "SUBJECT VERB happily LOCATION": 1,
            "SUBJECT VERB TIME": 1,
            "TIME SUBJECT VERB LOCATION": 1,
        },
        "SUBJECT": {"they": 1, "ARTICLE NOUN": 2, "ARTICLE boy and girl": 1},
        "TIME": {"many years ago": 1, "years ago": 1},
        "LOCATION": {"by ARTICLE sea": 2, "by ARTICLE NOUN": 1},
        "ARTICLE": "a the",
        "NOUN": "boy girl",
        "VERB": "lived played",
    }
)

# 1990, simple sentences: the paper's 29 words and 16 templates.
NOUNS = {
    "human": "man woman boy girl",
    "animal": "cat dog mouse",
    "aggressor": "dragon monster lion",
    "thing": "book rock car",
    "fragile": "glass plate",
    "food": "cookie bread sandwich",
}
VERBS = {
    "intransitive": "think sleep exist",
    "transitive": "see chase like",
    "labile": "move break",
    "perceiving": "smell see",
    "destroying": "break smash",
    "eating": "eat",
}
_PREDICATES_BY_SUBJECT = {
    "human": "eating food, perceiving thing, destroying fragile, intransitive, transitive human, labile thing, labile",
    "animal": "eating food, transitive animal, labile thing, labile",
    "thing": "labile",
    "aggressor": "destroying fragile, eating human, eating animal, eating food",
}
_SIMPLE_SENTENCE_TEMPLATES = {
    f"{subject} {predicate}": 1
    for subject, predicates in _PREDICATES_BY_SUBJECT.items()
    for predicate in predicates.split(",")
}
SIMPLE_SENTENCE_GRAMMAR = Grammar({"S": _SIMPLE_SENTENCE_TEMPLATES} | NOUNS | VERBS)

# 1991 and 1993. A symbol's digit is the grammatical number: 1 for singular and 2 for plural.
WORD_CLASSES = {
    "NAME": "John Mary",
    "N1": "boy girl cat dog",
    "N2": "boys girls cats dogs",
    "TRANSITIVE1": "chases feeds",
    "TRANSITIVE2": "chase feed",
    "OPTIONAL1": "sees hears",
    "OPTIONAL2": "see hear",
    "INTRANSITIVE1": "walks lives",
    "INTRANSITIVE2": "walk live",
    "WHO": "who",
    "END": ".",
}
WORDS = [word for words in WORD_CLASSES.values() for word in words.split()]
VERBS_BY_NUMBER = {
    number: " ".join(WORD_CLASSES[valency + number] for valency in ("TRANSITIVE", "OPTIONAL", "INTRANSITIVE")).split()
    for number in "12"
}
# The probability that each further noun phrase of a complex sentence also has a relative clause.
_ADDITIONAL_CLAUSE_PROBABILITY = 0.2


def build_relative_clause_grammar(complex_fraction):
    """Return the grammar in which `complex_fraction` of the sentences have at least one relative clause."""
    rules = WORD_CLASSES | {"S": {}, "SIMPLE1": {"N1": 2, "NAME": 1}, "SIMPLE2": {"N2": 1}}
    for number in "12":
        rules["S"] |= {
            f"SIMPLE{number} VP-SIMPLE{number} END": 1 - complex_fraction,
            f"MODIFIED{number} VP-NP{number} END": complex_fraction * 0.6,
            f"SIMPLE{number} VT{number} MODIFIED END": complex_fraction * 0.4,
        }
        # VT is a verb with an object, and VI a verb without one.
        rules |= {
            f"NP{number}": {
                f"SIMPLE{number}": 1 - _ADDITIONAL_CLAUSE_PROBABILITY,
                f"MODIFIED{number}": _ADDITIONAL_CLAUSE_PROBABILITY,
            },
            f"MODIFIED{number}": {
                f"N{number} who VP-NP{number}": 2,
                f"N{number} who NP1 VT1": 1,
                f"N{number} who NP2 VT2": 1,
            },
            f"VT{number}": {f"TRANSITIVE{number}": 2, f"OPTIONAL{number}": 1},
            f"VI{number}": {f"INTRANSITIVE{number}": 2, f"OPTIONAL{number}": 1},
            f"VP-SIMPLE{number}": {f"VI{number}": 1, f"VT{number} SIMPLE": 1},
            f"VP-NP{number}": {f"VI{number}": 1, f"VT{number} NP": 1},
        }
    return Grammar(rules | {phrase: f"{phrase}1 {phrase}2" for phrase in ("SIMPLE", "MODIFIED", "NP")})


# The main verb must agree with the first noun. {subject} is that noun's number, and {other} the other number.
AGREEMENT_TEMPLATES = {
    "no clause": "N{subject} INTRANSITIVE{subject} .",
    "subject relative": "N{subject} who TRANSITIVE{subject} N{other} INTRANSITIVE{subject} .",
    "object relative": "N{subject} who N{other} TRANSITIVE{other} INTRANSITIVE{subject} .",
    "two subject relatives": (
        "N{subject} who TRANSITIVE{subject} N{other} who TRANSITIVE{other} N{other} INTRANSITIVE{subject} ."
    ),
    "two object relatives": (
        "N{subject} who N{other} who N{other} TRANSITIVE{other} TRANSITIVE{other} INTRANSITIVE{subject} ."
    ),
}
