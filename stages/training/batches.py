"""Which samples each training step sees, and which worker takes which of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..data.feed import Order
from ..data.images.views import LEAST_AREA, NEARLY_WHOLE, draw_shifts, draw_views
from ..workers.seeds import Draw, generator

_BLEND = 0.4  # Both parameters of the beta distribution that mixup's shares come from.


@dataclass(frozen=True)
class Batches:
    """The images of a step, and their augmentation, depend on the seed, stage and step alone."""

    images: int
    size: int  # Over all workers.
    augment: str
    image_size: tuple[int, int] | None
    seed: int
    stage: int
    blends: bool = False  # Whether it uses mixup.
    settles_at: float = math.inf  # From this step on, photos look as they will when served.
    cycle: int = 0  # If set, all stages take turns at the same so many epochs.

    @property
    def per_epoch(self) -> int:
        return self.images // self.size

    def usual_steps(self) -> list[int]:
        """Those of the first epoch, with the most typical in their cost first."""
        return list(range(self.per_epoch))

    def passes(self, workers: int, accumulate: int) -> int:
        """Of one step, over all workers."""
        return max(1, min(workers * accumulate, self.size // 2))

    def parts(
        self, rank: int, workers: int, accumulate: int, even: bool = False
    ) -> list[tuple[np.ndarray, float]]:
        """This worker's passes: positions within the step's batch, and their share of its loss.

        BatchNorm needs two images a pass. A worker left without any repeats the first pass with a
        share of zero, so that it still takes part in the gradient exchange. With `even`, so does one
        that has fewer than the others.
        """
        parts = np.array_split(np.arange(self.size), self.passes(workers, accumulate))
        own = [(part, len(part) / self.size) for part in parts[rank::workers]]
        return own + [(parts[0], 0.0)] * ((len(parts[::workers]) if even else 1) - len(own))

    def orders(self, steps: range, parts: list[np.ndarray]) -> Iterator[Order]:
        mirror = "flip" in self.augment
        shifts_within = self.image_size if self.image_size and "crop" in self.augment else (0, 0)
        for step in steps:
            epoch, within = divmod(step, self.per_epoch)
            place = (0, (self.stage + epoch) % self.cycle) if self.cycle else (self.stage, epoch)
            key = (self.seed, Draw.EPOCH, *place)
            if within == 0 or step == steps.start:
                rng = generator(*key)
                order = rng.permutation(self.images)
                moves = draw_shifts(self.images, shifts_within, mirror, rng)
                close = draw_views(self.images, mirror, rng, LEAST_AREA)
                partners = rng.permutation(self.images)
                shares = rng.beta(_BLEND, _BLEND, self.per_epoch)
                wide = draw_views(self.images, mirror, rng, NEARLY_WHOLE)
            views, blends = (wide, False) if step >= self.settles_at else (close, self.blends)
            blend = float(min(shares[within], 1 - shares[within])) if blends else 0.0
            for part in parts:
                chosen = order[within * self.size + part]
                chosen = np.concatenate([chosen, partners[chosen]]) if blend else chosen
                if "zoom" in self.augment:
                    yield Order(chosen, None, key, views[chosen], blend)
                else:
                    yield Order(chosen, None if self.augment == "none" else moves[chosen], key, None, blend)


@dataclass(frozen=True)
class TextBatches(Batches):
    """Texts of about one length go together. A batch keeps its texts, so the teacher sees it only once."""

    lengths: np.ndarray | None = None

    @property
    def per_epoch(self) -> int:
        return -(-self.images // self.size)

    def usual_steps(self) -> list[int]:
        assert self.lengths is not None
        orders = self.orders(range(self.per_epoch), [np.arange(self.size)])
        longest = np.array([self.lengths[each.positions].max() for each in orders])
        return np.argsort(abs(longest - longest.mean()), kind="stable").tolist()

    @cached_property
    def _members(self) -> np.ndarray:
        assert self.lengths is not None
        # A few texts come twice, to fill the last batch.
        order = generator(self.seed, Draw.BUCKETS).permutation(self.images)
        order = np.resize(order, self.per_epoch * self.size)
        return order[np.argsort(self.lengths[order], kind="stable")].reshape(-1, self.size)

    def orders(self, steps: range, parts: list[np.ndarray]) -> Iterator[Order]:
        for step in steps:
            epoch, within = divmod(step, self.per_epoch)
            if within == 0 or step == steps.start:
                turns = generator(self.seed, Draw.EPOCH, self.stage, epoch).permutation(self.per_epoch)
            key = self.seed, Draw.SWAPS, self.stage, epoch
            yield from (Order(self._members[turns[within], part], key=key) for part in parts)
