"""Running totals by name, from which a step's metrics are made."""

from collections import defaultdict
from collections.abc import Mapping


class Sums(defaultdict[str, float]):
    def __init__(self) -> None:
        super().__init__(int)

    def add(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self[name] += value
