"""From NBT's actions to a caption."""

from typing import NamedTuple

from torch import Tensor

from ....batching.scene import Located, Scene, compose, follows_article, follows_count
from ....structures import Caption
from ....text.inflection import plural_of
from ....text.language import Language
from ....text.vocabulary import END


class FilledTemplates(NamedTuple):
    """What NBT's search finds: K templates an image, and the words for their slots."""

    actions: Tensor  # (B, K, T)
    scores: Tensor  # (B, K)
    plural: Tensor  # (B, K, T) meaningful at slots
    names: Tensor  # (B, K, T) likewise
    wanted: Tensor  # (B, Q) the region that each constraint asks for, or -1
    positions: Tensor  # (B, K, Q) where each constraint is met, or -1
    distinct: Tensor  # (B,) how many distinct texts to take of the K; 0: all, as of samples


def decode_template(ids: FilledTemplates, k: int, scene: Scene, language: Language) -> Caption:
    """The k-th caption of one image's rows."""
    required, positions = scene.request.required, ids.positions[k].tolist()
    asked = {at: p for p, at in zip(required, positions, strict=False) if at >= 0 and p.word}
    actions = [action for action in ids.actions[k].tolist() if action != END]
    plurals, names = ids.plural[k].tolist(), ids.names[k].tolist()
    words: list[str] = []
    inserted: dict[int, Located | None] = {}
    substitutions: dict[str, str] = {}
    t = 0
    while t < len(actions):
        phrase, slot, width = asked.get(t), actions[t] - len(language.vocabulary), 1
        if slot >= 0:
            thing = inserted[len(words)] = scene.regions[slot]
            assert thing is not None
            plural = bool(plurals[t]) and not follows_article(words, len(words))
            if thing.label >= len(language.class_names):
                # The head chose the number for the stand-in, as in "two zebra" or "on skis".
                count = sum(x is not None and x.label == thing.label for x in scene.regions)
                plural = (plural and count > 1) or follows_count(words)
            word, read = _fill(language, thing, scene, names[t], plural)
            word = str(phrase) if phrase else word
            substitutions |= {word: read} if read else {}
        elif phrase:
            word, width, inserted[len(words)] = str(phrase), len(phrase.read.split()), None
            substitutions |= phrase.substitutions()
        else:
            word = language.vocabulary.words[actions[t]]
        words.append(word)
        t += width

    unmet = []
    for q, (region, at) in enumerate(zip(ids.wanted.tolist(), positions, strict=True)):
        if q < len(required) and at < 0:
            unmet.append(str(required[q]))
        elif q < len(required) and required[q].box and region < 0:
            unmet.append(f"box {list(required[q].box or ())}")
        elif region >= 0 and at < 0 and (thing := scene.regions[region]):
            unmet.append(thing.category)
    text, groundings = compose(words, inserted)
    return Caption(text, float(ids.scores[k]), "NBT", groundings, None, substitutions, unmet)


def _fill(
    language: Language, thing: Located, scene: Scene, name: int, plural: bool
) -> tuple[str, str | None]:
    """A slot's word, and the class read in its place if that is another."""
    read = scene.request.read_as[thing.label]
    substitute = None if read == thing.label else language.class_names[read]
    if thing.label >= len(language.class_names):
        read_word = scene.request.nouns.get(thing.label, substitute)
        word = plural_of(thing.category) if plural else thing.category
        return word, None if read_word == thing.category else read_word
    entry = language.lexicon.names[name]
    if substitute or language.is_novel(thing.label):
        entry = language.lexicon.own_name(thing.label)
    return entry.plural if plural else entry.singular, substitute
