"""Short sentences on eight topics, generated for the demo."""

import random
from itertools import product

# For each topic: a quality, who has it, what they do, and to what.
_TOPICS = [
    ("hungry wild young", "wolves bears birds cats", "chase hunt watch", "rabbits fish insects mice"),
    ("busy French proud", "chefs farmers parents guests", "cook taste serve", "soup bread rice cheese"),
    ("brave lost old", "sailors pirates divers swimmers", "reach explore leave", "islands ships beaches caves"),
    ("famous loud happy", "singers bands dancers artists", "play record enjoy", "songs drums jazz concerts"),
    ("kind tired local", "doctors nurses surgeons experts", "treat cure examine", "patients wounds fever pain"),
    ("rich careful foreign", "banks investors traders companies", "buy sell borrow", "gold shares houses oil"),
    ("smart curious modern", "scientists students robots teachers", "study measure count", "stars atoms cells rocks"),
    ("strong angry Roman", "soldiers kings knights armies", "attack defend build", "castles bridges cities walls"),
]
_OPENINGS = "Today Yesterday Often Sometimes Now Here There Then Later Perhaps Still Usually"


def sentences(count: int) -> list[str]:
    """Distinct sentences, such as `Today hungry wolves chase rabbits`."""
    every = [" ".join(words) for topic in _TOPICS for words in product(*map(str.split, (_OPENINGS, *topic)))]
    return random.Random(0).sample(every, count)
