"""All that a model knows of words, and the form in which checkpoints store it."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .lexicon import Lexicon, Name
from .tokenizer import DEFAULT_TOKENIZER
from .vocabulary import Vocabulary

# Format 2 adds the tokenizer's name, and is written only for another than the default.
FORMAT_VERSION = 2


@dataclass(eq=False)
class Language:
    class_names: list[str]
    vocabulary: Vocabulary
    lexicon: Lexicon
    trained_names: dict[str, int]
    """How often training captions used each form of a name, if often enough to learn it."""
    supercategories: list[str] = field(default_factory=list)
    """One per class, or empty."""
    name_vectors: dict[str, np.ndarray] = field(default_factory=dict)
    """Pretrained vectors of the singular names that have one."""
    base: "Language | None" = None
    """The language that this one extends. It is not stored."""

    @classmethod
    def from_captions(
        cls,
        images: Iterable[Sequence[str]],
        class_names: Sequence[str],
        lexicon: Lexicon,
        *,
        min_count: int,
        held_out: Collection[int] = (),
    ) -> "Language":
        """Count words and names over each image's captions, bar images naming a held-out class."""
        words: Counter[str] = Counter()
        names: Counter[str] = Counter()
        for captions in images:
            sentences = [lexicon.tokenize(caption) for caption in captions]
            mentions = [(s, m) for s in sentences for m in lexicon.mentions(s)]
            if not any(m.category in held_out for _, m in mentions):
                words.update(word for sentence in sentences for word in sentence)
                names.update(" ".join(s[m.start : m.end]) for s, m in mentions)
        trained = {name: count for name, count in sorted(names.items()) if count >= min_count}
        return cls(list(class_names), Vocabulary.from_counts(words, min_count), lexicon, trained)

    def extended(self, other: "Language") -> "Language":
        """With the other's words and names too. Known words keep their ids."""
        added = [word for word in other.vocabulary.words if word not in self.vocabulary]
        vocabulary = Vocabulary([*self.vocabulary.words, *added])
        names = other.trained_names | self.trained_names
        return replace(self, vocabulary=vocabulary, trained_names=names, base=self)

    def difference(self, other: "Language") -> str:
        """The first thing in which the other differs, or "" if there is none."""
        lists: dict[str, tuple[Sequence[object], Sequence[object]]] = {
            "class": (self.class_names, other.class_names),
            "word": (self.vocabulary.words, other.vocabulary.words),
            "name": (self.lexicon.names, other.lexicon.names),
        }
        for kind, (ours, theirs) in lists.items():
            for index, (a, b) in enumerate(itertools.zip_longest(ours, theirs)):
                if a != b:
                    return f"{kind} {index} is {b!r} in the weights but {a!r} in the model"
        return "" if self.to_json() == other.to_json() else "their counts or vectors differ"

    def tokenize(self, text: str) -> list[str]:
        return self.lexicon.tokenize(text)

    def class_index(self, name: str, where: str) -> int:
        """The index of a class, by its name; `where` is the key to blame if there is none."""
        if name not in self.class_names:
            raise ValueError(f"{where}: {name!r} is not among the classes {self.class_names}")
        return self.class_names.index(name)

    def trained_name(self, category: int, plural: bool | None = None) -> str | None:
        """A name of the class that the model learned, if possible in the given number.

        The default number is that of the class name: "dog", but "skis".
        """
        names = [self.lexicon.names[i] for i in self.lexicon.by_category[category]]
        if plural is None:
            plural = self.tokenize(self.class_names[category]) != names[0].singular.split()
        wanted = [name.plural if plural else name.singular for name in names]
        other = [name.singular if plural else name.plural for name in names]
        forms = [wanted[0], other[0], *wanted[1:], *other[1:]]
        return next((form for form in forms if form in self.trained_names), None)

    def is_novel(self, category: int) -> bool:
        return self.trained_name(category) is None

    def to_json(self) -> str:
        vectors = {
            name: base64.b64encode(vector.astype("<f4").tobytes()).decode()
            for name, vector in self.name_vectors.items()
        }
        record = {
            "version": 1,
            "class_names": self.class_names,
            "supercategories": self.supercategories,
            "vocabulary": self.vocabulary.words,
            "lexicon": self.lexicon.names,
            "trained_names": self.trained_names,
            "name_vectors": vectors,
        }
        if self.lexicon.tokenizer != DEFAULT_TOKENIZER:
            record |= {"version": 2, "tokenizer": self.lexicon.tokenizer}
        return json.dumps(record, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Language":
        record = json.loads(text)
        if record["version"] > FORMAT_VERSION:
            raise ValueError(
                f"its vocabulary is stored in format {record['version']}, and this detcap reads "
                f"up to {FORMAT_VERSION}; upgrade detcap"
            )
        return cls(
            record["class_names"],
            Vocabulary(record["vocabulary"]),
            Lexicon(
                [Name(*name) for name in record["lexicon"]],
                record.get("tokenizer", DEFAULT_TOKENIZER),
            ),
            record["trained_names"],
            record["supercategories"],
            {
                name: np.frombuffer(base64.b64decode(data), "<f4").astype(np.float32)
                for name, data in record["name_vectors"].items()
            },
        )
