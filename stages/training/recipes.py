"""How each kind of input is trained: every default that differs between them."""

import math
from dataclasses import dataclass, replace

from infoprune.moves.size import SMALLEST_PHOTO
from infoprune.runs.records import Preprocessing, Signature

_FAINTEST_MAPS = 0.01  # Of their first weight.


@dataclass(frozen=True)
class Recipe:
    # The weight of each term of the loss, beside that of the teacher's logits.
    labels: float
    temperature: float
    last_map: float
    early_maps: float  # Shared among them.
    head_input: float

    map_steps: float = math.inf  # After so many, the terms of the features fade.
    augment: str = "none"
    optimizer: str = "muon"
    rate_share: float | None = None  # Of the optimizer's usual rate.
    # Retraining's shares of that rate. After a light cut, all of it undoes more than few samples teach.
    least_rate: float = 1
    most_rate: float = 1
    plain_epochs: float = 0  # A retraining of up to so many is not augmented.
    new_head_epochs: float = 3
    views: int = 60_000  # What it takes to win back most of a deep cut.
    fewest_epochs: int = 10
    # In standard errors: the best epoch is mostly the luckiest, and not yet annealed.
    lead_of_best: float = 2
    bf16_on_cpu: bool = True

    def map_share(self, step: int) -> float:
        """Maps soon lead a cut model back. Then it would spend its few weights on what it cannot match."""
        return 1.0 if step <= self.map_steps else max(_FAINTEST_MAPS, (self.map_steps / step) ** 2)

    def epochs_for(self, samples: int) -> float:
        return float(min(20, max(self.fewest_epochs, round(self.views / samples))))


# Many small images can teach a whole feature map. A few photos cannot, and its error would drown the rest.
SMALL_IMAGES = Recipe(1, 4, 150, 30, 0, augment="crop", lead_of_best=0, bf16_on_cpu=False)
# Their labels take over from the maps. An image that comes only once cannot be learnt by heart.
SMALL_CLASSIFIED = replace(SMALL_IMAGES, map_steps=250, most_rate=1.5, plain_epochs=1)
PHOTOS = Recipe(0.3, 2, 20, 20, 6, augment="zoom", least_rate=0.1, new_head_epochs=6)
# On a batch of short texts, Muon's own step would take longer than the model's.
TEXTS = Recipe(0.3, 2, 10, 10, 3, optimizer="adamw", rate_share=1 / 30, views=150_000, fewest_epochs=2)
LANGUAGE = Recipe(0.5, 1, 0, 0, 0, optimizer="adamw", views=4000, fewest_epochs=1)
# A short answer's few tokens say little of what the teacher knows. On general text, its states add nothing.
NARROW_JOB = replace(LANGUAGE, last_map=10, early_maps=30, head_input=10)


def recipe_for(taken: Preprocessing | Signature) -> Recipe:
    if isinstance(taken, Preprocessing):
        return PHOTOS if min(taken.size) >= SMALLEST_PHOTO else SMALL_IMAGES
    if taken.generation:
        return NARROW_JOB if taken.generation.is_narrow else LANGUAGE
    return TEXTS if taken.max_length else SMALL_IMAGES
