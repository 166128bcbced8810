"""CIDEr-D on tokenised captions, fast enough to be a reward in training."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

Tokens = Sequence[str]

_ORDERS = 4
_SIGMA = 6.0
_IMAGES_AT_ONCE = 1000
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class CiderD:
    """CIDEr-D (Vedantam et al., 2015), equal to pycocoevalcap's on the same tokens.

    An n-gram is held as a 64-bit hash, and only if several images have it.

    Args:
        references: for each image, its tokenised captions. They give the document frequencies.
    """

    def __init__(self, references: Iterable[Sequence[Tokens]]) -> None:
        images, found = iter(references), []
        self.num_images = 0
        while chunk := list(itertools.islice(images, _IMAGES_AT_ONCE)):
            self.num_images += len(chunk)
            found.append(_once_per_image(chunk))
        if not self.num_images:
            raise ValueError("CIDEr needs the references of at least one image")
        keys, counts = np.unique(np.concatenate(found), return_counts=True)
        # An n-gram of one image weighs as much as an unseen one, for which the last key stands.
        self._keys = np.append(keys[counts > 1], ~np.uint64(0))
        self._weights = math.log(self.num_images) - np.log(np.append(counts[counts > 1], 1))

    def scores(self, candidates: Sequence[Tokens], references: Sequence[Tokens]) -> list[float]:
        """Each candidate's score against one image's references, from 0 to 10."""
        if not references:
            raise ValueError("CIDEr needs at least one reference for an image")
        captions, split = [*candidates, *references], len(candidates)
        keys, rows, orders = _ngrams(captions)
        keys, columns = np.unique(keys, return_inverse=True)
        order_of = np.zeros((len(keys), _ORDERS))
        order_of[columns, orders] = 1

        places = self._keys.searchsorted(keys)
        weights = self._weights[np.where(self._keys[places] == keys, places, -1)]
        counts = np.bincount(rows * len(keys) + columns, minlength=len(captions) * len(keys))
        vectors = counts.reshape(len(captions), len(keys)) * weights
        norms = np.sqrt(vectors**2 @ order_of)
        norms[norms == 0] = 1

        clipped = np.minimum(vectors[:split, None], vectors[split:]) * vectors[split:]
        cosines = clipped @ order_of / (norms[:split, None] * norms[split:])
        lengths = np.array([len(caption) for caption in captions])
        penalties = np.exp(-((lengths[:split, None] - lengths[split:]) ** 2) / (2 * _SIGMA**2))
        return (10 * (cosines.mean(2) * penalties).mean(1)).tolist()


@functools.lru_cache(maxsize=2**16)
def _word_key(word: str) -> int:
    # Not hash(), which differs between processes.
    digest = hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _ngrams(captions: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The key, the caption's index and the length less one of every n-gram, shortest first."""
    words = np.fromiter(map(_word_key, itertools.chain.from_iterable(captions)), np.uint64)
    owners = np.repeat(np.arange(len(captions)), [len(caption) for caption in captions])
    keys, rows, running = [words], [owners], words
    for n in range(1, _ORDERS):
        running = running[:-1] * _MIXER + words[n:]
        whole = owners[:-n] == owners[n:]
        keys.append(running[whole])
        rows.append(owners[n:][whole])
    orders = np.repeat(np.arange(_ORDERS), [len(x) for x in keys])
    return np.concatenate(keys), np.concatenate(rows), orders


def _once_per_image(images: Sequence[Sequence[Tokens]]) -> np.ndarray:
    """Each n-gram's key, once for every image that has it."""
    keys, rows, _ = _ngrams([caption for captions in images for caption in captions])
    owners = np.repeat(np.arange(len(images), dtype=np.uint64), [len(x) for x in images])[rows]
    return keys[np.unique(keys + owners, return_index=True)[1]]
