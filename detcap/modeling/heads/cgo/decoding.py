"""From CGO's word ids to a caption."""

from typing import NamedTuple

from torch import Tensor

from ....batching.requests import Phrase
from ....batching.scene import Located, Scene, compose
from ....structures import Caption
from ....text.inflection import plural_of
from ....text.language import Language
from ....text.vocabulary import END


class GuidedSentences(NamedTuple):
    """What CGO's search finds. G counts each guide once for each of its captions."""

    words: Tensor  # (B, G, T) whole sentences, with the guide as the decoder read it
    scores: Tensor  # (B, G) under LSTM-R
    left_scores: Tensor  # (B, G) of the left part under LSTM-L
    starts: Tensor  # (B, G) position of the guide
    widths: Tensor  # (B, G) its number of words; 0 for a plain caption
    labels: Tensor  # (B, G) or -1
    regions: Tensor  # (B, G) the best region of that label, or -1
    slots: Tensor  # (B, G) which of the input's guides it is, if the input has any
    mask: Tensor  # (B, G) False where there is no such caption
    objects: Tensor  # (B, classes) the guide source's scores


def decode_guided(ids: GuidedSentences, g: int, scene: Scene, language: Language) -> Caption:
    """The g-th caption of one image's rows."""
    words = [language.vocabulary.words[i] for i in ids.words[g].tolist() if i != END]
    start, width, label, region, slot = (
        int(x[g]) for x in (ids.starts, ids.widths, ids.labels, ids.regions, ids.slots)
    )
    request, score = scene.request, float(ids.scores[g])
    asked = request.guides[slot] if request.guides else Phrase(None, None)
    if width == 0:
        return Caption(compose(words, {})[0], score, "CGO", unmet=[str(asked)] if asked.box else [])

    category = request.label_names[label] if label >= 0 else str(asked)
    read = " ".join(words[start : start + width])
    word = asked.word or printed_name(language, label, category, read)
    guide = Phrase(word, None, read)
    words[start : start + width] = [word]
    thing = scene.regions[region] if region >= 0 else None
    if asked.box is not None:
        under = scene.picked[slot]
        thing = Located(label, category, asked.box, under.instance if under else None)
    text, groundings = compose(words, {start: thing})
    return Caption(text, score, "CGO", groundings, word, guide.substitutions())


def printed_name(language: Language, label: int, name: str, read: str) -> str:
    """The word to print for a guide that the head has chosen, singular or plural like `read`.

    Args:
        language: the model's.
        label, name: the guide's class or new label.
        read: the words that the decoder read for it.
    """
    mention = language.lexicon.lookup(read)
    plural = mention is not None and mention.plural
    if label >= len(language.class_names):
        # The class "skis" is read in the plural for one object too.
        usual = mention and read == language.trained_name(mention.category)
        return plural_of(name) if plural and not usual else name
    usual_names = language.trained_name(label), language.trained_name(label, True)
    if mention and mention.category == label and read not in usual_names:
        return read  # a fine-grained name, which a tagger chose
    own = language.lexicon.own_name(label)
    return own.plural if plural else own.singular
