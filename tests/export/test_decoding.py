"""The tensor form of `decode`, against the heads' own on random ids."""

import random

import pytest
import torch

from detcap import NBT, Captioner, Language
from detcap.batching.scene import Located, Scene
from detcap.export.decoding import TensorDecode
from detcap.modeling.heads import UpDown
from detcap.modeling.heads.cgo.decoding import GuidedSentences
from detcap.modeling.heads.nbt.decoding import FilledTemplates
from detcap.modeling.heads.sequence import Sentences
from detcap.modeling.namer import Named, Namer
from detcap.text.tokenizer import detokenize
from tests.helpers import TOY_MODEL

STEPS, REGIONS = 9, 4


@pytest.fixture(scope="module", params=["layout", TOY_MODEL], ids=["layout", "held out"])
def model(request):
    return Captioner.from_pretrained(request.param, "cpu").model


def some_words(language, count):
    """Those on which an article depends, and a few others."""
    words = [x for x in ["a", "a", "an", "couple", "few", "red", "'s"] if x in language.vocabulary]
    return random.choices([*language.vocabulary.encode(words), 5, 9], k=count)


def padded(ids):
    return torch.tensor([ids + [0] * (STEPS - len(ids))])


def template(head, request, labels):
    language, count = head.language, random.randint(1, STEPS - 1)
    slots = [random.randrange(REGIONS) if random.random() < 0.4 else -1 for _ in range(count)]
    words = zip(slots, some_words(language, count), strict=True)
    actions = [len(language.vocabulary) + slot if slot >= 0 else word for slot, word in words]
    by_category = language.lexicon.by_category
    names = [random.choice(by_category[request.read_as[labels[slot]]]) for slot in slots]
    plural, nothing = torch.randint(2, (1, STEPS)), torch.zeros(1, 0).long()
    scores = torch.tensor([-1.0])
    rest = nothing[0], nothing, torch.tensor(1)
    return FilledTemplates(padded(actions), scores, plural, padded(names), *rest)


def guided(head, request, labels):
    region = random.randrange(-1, REGIONS)
    label = labels[region] if random.random() < 0.9 else -1
    read = random.choice([head.class_words, head.plural_words])[request.read_as[label]]
    guide = [i for i in read.tolist() if i >= 0 and label >= 0]
    before, after = (some_words(head.language, random.randint(0, 3)) for _ in range(2))
    columns = -1.0, -1.0, len(before), len(guide), label, region, 0, True, 0.0
    words = padded(before + guide + after)
    return GuidedSentences(words, *(torch.tensor([x]) for x in columns))


@pytest.mark.parametrize("name, draw", [("NBT", template), ("CGO", guided)])
def test_it_gives_what_the_head_decodes(model, name, draw):
    head, classes = model.caption_heads[name], model.language.class_names
    request = model.branch.request_encoder.plain((9, 9))
    decode = TensorDecode(head, model.language, request.read_as)
    awkward = [i for i, x in enumerate(classes) if x in ("skis", "scissors", "hot dog", "apple")]
    for _ in range(300):
        labels = random.choices([*range(len(classes)), *awkward * 20], k=REGIONS)
        regions = [Located(c, classes[c], (0, 0, 1, 1), r) for r, c in enumerate(labels)]
        ids = draw(head, request, labels)
        (expected,) = head.decode(ids, Scene(request, None, regions, []))
        decoded = decode(ids, torch.tensor(labels))
        words = [decode.words[i] for i in decoded.words.tolist() if i]
        assert detokenize(words)[0] == expected.text
        grounded = [(words[t], r) for t, r in enumerate(decoded.regions.tolist()) if r >= 0]
        assert grounded == [(x.word, x.instance) for x in expected.groundings]


@pytest.mark.parametrize(
    "written, printed",
    [
        ("a zebra", "an okapi"),
        ("the zebras", "the okapis"),
        ("three zebra", "three okapis"),
        ("a herd of zebra", "a herd of okapis"),
        ("a picture of zebra", "a picture of okapi"),
    ],
)
def test_an_open_name_has_the_number_that_the_sentence_needs(written, printed):
    language = Language.from_captions([written, "zebra zebras"], ["dog"])
    head, ids = UpDown(language, 0, decoder="TransformerDecoder", hidden=8), language.vocabulary
    namer = Namer(language, 2, 1)
    namer.set_names(["okapi"], torch.ones(1, 2), ["okapi"])
    named = Named(*map(torch.tensor, (0, 0.0, ids.encode(["zebra", "zebras"]), -1)))
    found = Sentences(padded(ids.encode(written.split())), torch.zeros(1))
    assert namer.rename(head.decode(found, None)[0], named, None).text == printed
    decode = TensorDecode(head, language, [0], namer)
    words = decode(found, torch.zeros(1), named).words.tolist()
    assert " ".join(decode.words[i] for i in words if i) == printed


def test_a_head_that_decodes_in_its_own_way_is_refused(model):
    class Shouting(NBT):
        def decode(self, ids, scene):
            return []

    head = Shouting(model.language, 0, decoder="TransformerDecoder", hidden=8)
    with pytest.raises(ValueError, match="Shouting has a `decode` of its own"):
        TensorDecode(head, model.language, [])
