"""The nouns that a model has learned, among which a stand-in for a new name is chosen."""

from .language import Language
from .names import read_names

MAX_NOUNS = 2000


def learned_names(language: Language) -> list[str]:
    """The singular of each name of a class that the model learned, most used first."""
    counts = {
        name.singular: sum(language.trained_names.get(form, 0) for form in set(name[1:]))
        for name in language.lexicon.names
    }
    return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])


def learned_nouns(language: Language) -> list[str]:
    """The vocabulary's other words for things, most used first.

    There is no tagger, so a noun is a word that LVIS lists, or one that is also used with "s" at
    its end and not with "ing".
    """
    vocabulary, things = language.vocabulary, {x for names in read_names("lvis") for x in names}

    def is_noun(word: str) -> bool:
        is_verb = any(f"{stem}ing" in vocabulary for stem in (word, word[:-1], word + word[-1]))
        has_plural = len(word) > 2 and (f"{word}s" in vocabulary or f"{word}es" in vocabulary)
        return word in things or (has_plural and not is_verb)

    nouns = (x for x in vocabulary.words if is_noun(x) and language.lexicon.lookup(x) is None)
    return list(nouns)[:MAX_NOUNS]
