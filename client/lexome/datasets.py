"""The working example of Sering, Milin and Baayen (2018)."""

import random

# The paper's Table 1. Each row has a sentence, its lexomes and its frequency.
TABLE_1 = [
    ("Mary passed away", "MARY DIE PAST", 40),
    ("Bill kicked the ball", "BILL KICK PAST DEF BALL", 100),
    ("John kicked the ball away", "JOHN KICK PAST DEF BALL AWAY", 120),
    ("Mary died", "MARY DIE PAST", 300),
    ("Mary bought clothes for the ball", "MARY BUY PAST CLOTHES FOR DANCEPARTY", 20),
    ("Ann bought a ball", "ANN BUY PAST INDEF BALL", 45),
    ("John filled the bucket", "JOHN FILL PAST DEF BUCKET", 100),
    ("John kicked the bucket", "JOHN DIE PAST", 10),
    ("Bill ate the apple pie", "BILL EAT DEF APPLEPIE", 3),
    ("Ann tasted an apple", "ANN TASTE PAST INDEF APPLE", 33),
]


def working_example(seed: int = 2, times: int = 1) -> list[tuple[str, list[str]]]:
    """Return the 771 events of the paper's Table 1, in random order.

    Args:
        seed: The random seed of the order.
        times: The factor by which each sentence's frequency is multiplied.

    Returns:
        A list of `(sentence, lexomes)` pairs, which any method with an `events` parameter accepts.
    """
    events = [(sentence, lexomes.split()) for sentence, lexomes, frequency in TABLE_1 for _ in range(frequency * times)]
    random.Random(seed).shuffle(events)
    return events
