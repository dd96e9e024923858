"""How the places of a run's steps are shared among weighted datasets."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction


class Mix:
    """Gives each place to a dataset, spreading every dataset's places evenly. Shares that are whole are met exactly."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] = (1,)) -> None:
        """`sizes` counts each dataset's rows. Datasets without weights are joined, and are one dataset here."""
        self.sizes = tuple(sizes)
        exact = [Fraction(str(weight)) for weight in weights]  # As a float, 0.3 is not three times 0.1.
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self._heaviest_first = sorted(range(len(sizes)), key=lambda dataset: -self._weights[dataset])

    def counts(self, places: int) -> list[int]:
        """Say how many of the first `places` each dataset has. Each takes its share of what the heavier left."""
        counts = [0] * len(self.sizes)
        weight_left = sum(self._weights)
        for dataset in self._heaviest_first:
            weight = self._weights[dataset]
            counts[dataset] = (2 * places * weight + weight_left) // (2 * weight_left)
            places -= counts[dataset]
            weight_left -= weight
        return counts

    def dataset_at(self, place: int) -> int:
        before = self.counts(place)
        after = self.counts(place + 1)
        return next(dataset for dataset, count in enumerate(after) if count > before[dataset])

    def places_until(self, wanted: Sequence[int], start: int = 0) -> int:
        """Count the places from `start` on that it takes for each dataset to get its `wanted` number."""
        targets = [had + more for had, more in zip(self.counts(start), wanted, strict=True)]

        def is_enough(places: int) -> bool:
            return all(count >= target for count, target in zip(self.counts(start + places), targets, strict=True))

        limit = 1
        while not is_enough(limit):
            limit *= 2
        return bisect_left(range(limit), True, key=is_enough)

    def places_in(self, epochs: int) -> int:
        """Count the places that it takes to draw every row `epochs` times."""
        return self.places_until([size * epochs for size in self.sizes])
