"""Features for images without pixels, drawn from what their captions say.

A few thousand photos are too few to teach a decoder to read features, but enough for a linear
model of features given words. Drawing from that gives every layout features to learn from.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from detcap.data.build import LAYOUT_FEATURES_REGISTRY
from detcap.data.cache import FeatureCache
from detcap.structures import Record
from detcap.text.tokenizer import tokenize

# The fit takes time in the cube of this.
MAX_PHOTOS = 3000
_PENALTIES = np.logspace(-1, 2, 7)


@LAYOUT_FEATURES_REGISTRY.register()
class FeatureSimulator:
    """Ridge regression from an image's words to its features, with that fit's errors as noise.

    Args:
        records: the training photos.
        cache: their feature maps. The regression predicts the mean of a map.
    """

    def __init__(self, records: Sequence[Record], cache: FeatureCache) -> None:
        usable = [x for x in records if x.get("captions") and x["file_name"] in cache]
        if len(usable) < 2:
            raise ValueError("DATASETS.TRAIN_LAYOUTS needs two captioned photos in DATASETS.TRAIN")
        usable = usable[:: -(-len(usable) // MAX_PHOTOS)]
        maps = (cache.read(x["file_name"])[0].feature for x in usable)
        features = torch.stack([x.float().mean((1, 2)) for x in maps if x is not None]).numpy()

        bags = [_bag(x["captions"]) for x in usable]
        photos = Counter(word for bag in bags for word in bag)
        self._columns = {word: column for column, word in enumerate(sorted(photos))}
        self._rarity = np.log([(1 + len(bags)) / photos[word] for word in self._columns]) ** 0.5
        words = np.zeros((len(bags), len(photos)), np.float32)
        for row, bag in zip(words, bags, strict=True):
            columns, values = self._encode(bag)
            row[columns] = values
        self._weights, self._errors = _ridge(words - words.mean(0), features - features.mean(0))
        self._offset = features.mean(0) - words.mean(0) @ self._weights

    def expected(self, captions: Sequence[str]) -> np.ndarray:
        """The mean features of an image with these captions."""
        columns, values = self._encode(_bag(captions))
        return self._offset + values @ self._weights[columns]

    def __call__(self, captions: Sequence[str]) -> torch.Tensor:
        """One draw. Real errors, unlike Gaussian ones, have the long tails of real photos."""
        first, second = self._errors[np.random.randint(len(self._errors), size=2)]
        return torch.from_numpy(self.expected(captions) + (first - second) * 0.5**0.5).float()

    def _encode(self, bag: Counter[str]) -> tuple[list[int], np.ndarray]:
        known = [word for word in bag if word in self._columns]
        columns = [self._columns[word] for word in known]
        values = self._rarity[columns] * [bag[word] for word in known]
        return columns, (values / (np.linalg.norm(values) or 1)).astype(np.float32)


def _bag(captions: Sequence[str]) -> Counter[str]:
    """How many of the captions hold each word."""
    return Counter(word for text in captions for word in dict.fromkeys(tokenize(text)))


def _ridge(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and leave-one-out errors for centred data.

    Words explain only some of the targets' principal components, so each has its own penalty.
    """
    axes = np.linalg.svd(targets, full_matrices=False)[2]
    spectrum, basis = np.linalg.eigh(inputs @ inputs.T)
    spectrum, rotated = spectrum.clip(0), basis.T @ (targets @ axes.T)
    duals, errors = np.zeros_like(rotated), np.full_like(rotated, np.inf)
    for penalty in (_PENALTIES * (spectrum.mean() or 1)).tolist():
        dual = basis @ (rotated / (spectrum + penalty)[:, None])
        # The second term is for the mean, which leaving a photo out moves too.
        leverage = basis**2 @ (1 / (spectrum + penalty)) - 1 / (len(inputs) * penalty)
        error = dual / leverage[:, None]
        better = (error**2).sum(0) < (errors**2).sum(0)
        duals[:, better], errors[:, better] = dual[:, better], error[:, better]
    return inputs.T @ duals @ axes, errors @ axes
