import pytest

from detcap import Caption, Grounding, Language
from detcap.batching.scene import Located, Scene, with_plural_boxes

CLASSES = ["dog", "sheep", "cat"]
BOXES = [(float(i), 0.0, i + 1.0, 1.0) for i in range(7)]
REGIONS = ["dog", "sheep", "dog", "cat", "dog", "sheep", "dog"]


@pytest.mark.parametrize(
    ("text", "slots", "expected"),
    [
        ("dogs on a lawn", {"dogs": 2}, [[2, 0, 4, 6]]),
        ("two large dogs", {"dogs": 4}, [[4, 0]]),
        ("a dog", {"dog": 0}, [[0]]),
        ("puppies around a dog", {"puppies": 0, "dog": 4}, [[0, 2, 6], [4]]),
        ("two cats and dogs", {"cats": 3, "dogs": 0}, [[3], [0, 2, 4, 6]]),
        ("a white sheep", {"sheep": 1}, [[1]]),
        ("a herd of sheep", {"sheep": 1}, [[1, 5]]),
    ],
)
def test_a_plural_covers_the_regions_of_its_class(text, slots, expected):
    regions = [Located(CLASSES.index(x), x, BOXES[i], i) for i, x in enumerate(REGIONS)]
    words = [
        Grounding(word, (at := text.rindex(word), at + len(word)), REGIONS[r], BOXES[r], r)
        for word, r in slots.items()
    ]
    language = Language.from_captions([text], CLASSES)
    scene = Scene(None, None, [*regions, None], [])
    found = with_plural_boxes(Caption(text, 0.0, "NBT", words), scene, language).groundings
    assert [[BOXES.index(box) for box in word.boxes] for word in found] == expected
    assert [word.box for word in found] == [word.box for word in words]
