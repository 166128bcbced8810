"""All that a model knows of words, and the form in which checkpoints store it."""

import base64
import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..structures import Caption
from .editing import close_up, respell
from .lexicon import Lexicon, Name, build_lexicon
from .spelling import Spelling
from .tokenizer import WORDS, WRITTEN
from .vocabulary import Vocabulary

# Format 2 adds the tokenizer's name, and 3 the spelling. The oldest that will do is written.
FORMAT_VERSION = 3
STATE_KEY = "caption_language._extra_state"


@dataclass(eq=False)
class Language:
    """A model's classes, its vocabulary, and the names by which captions call each class.

    Make one with `from_captions`. State dicts carry it, and `from_state_dict` reads it back.
    """

    class_names: list[str]
    vocabulary: Vocabulary
    lexicon: Lexicon
    trained_names: dict[str, int]
    """How often training captions used each form of a name, if often enough to learn it."""
    supercategories: list[str] = field(default_factory=list)
    """One per class, or empty."""
    name_vectors: dict[str, np.ndarray] = field(default_factory=dict)
    """Pretrained vectors of the singular names that have one."""
    category_ids: list[int | None] = field(default_factory=list)
    """Each class's id in the instances file, or empty."""
    spelling: Spelling | None = None
    """How the training captions wrote their tokens. Only the tokenizer "written" has one."""
    base: "Language | None" = None
    """In fine-tuning, the stored language that this one extends. It is not stored itself."""

    @classmethod
    def from_captions(
        cls,
        sentences: Iterable[str | Sequence[str]],
        class_names: Sequence[str],
        lexicon: Lexicon | str = "",
        *,
        min_count: int = 1,
        held_out: Collection[int] = (),
    ) -> "Language":
        """Count the words and the names of classes in training captions.

        Args:
            sentences: captions, or for each image a list of them.
            class_names: the detector's classes, in its order.
            lexicon: a file of names, one class a line. Default: the class names, and the usual
                synonyms of those that COCO has.
            min_count: a word enters the vocabulary when it is used this often.
            held_out: classes; an image whose captions name one is not counted.
        """
        if isinstance(sentences, str) or isinstance(class_names, str) or not len(class_names):
            raise ValueError("a language needs a list of captions and a list of class names")
        if not isinstance(lexicon, Lexicon):
            lexicon = build_lexicon(class_names, os.fspath(lexicon))
        words: Counter[str] = Counter()
        names: Counter[str] = Counter()
        texts: list[str] = []
        for image in sentences:
            own = [image] if isinstance(image, str) else list(image)
            captions = list(map(lexicon.tokenize, own))
            mentions = [(s, m) for s in captions for m in lexicon.mentions(s)]
            if not any(m.category in held_out for _, m in mentions):
                texts += own
                words.update(itertools.chain.from_iterable(captions))
                names.update(" ".join(s[m.start : m.end]) for s, m in mentions)
        trained = {name: count for name, count in sorted(names.items()) if count >= min_count}
        vocabulary = Vocabulary.from_counts(words, min_count)
        spelling = Spelling.learn(texts, vocabulary) if lexicon.tokenizer == WRITTEN else None
        return cls(list(class_names), vocabulary, lexicon, trained, spelling=spelling)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Language":
        """The language in the state dict of a model that has one `CaptionBranch`."""
        state = state["model"] if isinstance(state.get("model"), Mapping) else state
        keys = [key for key in state if key.endswith(STATE_KEY)]
        if len(keys) != 1:
            raise ValueError(f"the state dict must have one key that ends in {STATE_KEY}: {keys}")
        return cls.from_json(state[keys[0]].cpu().numpy().tobytes().decode())

    def extended(self, other: "Language") -> "Language":
        """With the other's words and names too, and its spelling. Known words keep their ids."""
        added = [word for word in other.vocabulary.words if word not in self.vocabulary]
        vocabulary = Vocabulary([*self.vocabulary.words, *added])
        names = other.trained_names | self.trained_names
        spelling = self.spelling
        if spelling and other.spelling:
            spelling = other.spelling.with_names_of(spelling, other.vocabulary)
        return replace(self, vocabulary=vocabulary, trained_names=names, spelling=spelling)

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
        same = self.to_json() == replace(other, category_ids=self.category_ids).to_json()
        return "" if same else "their counts or vectors differ"

    def tokenize(self, text: str) -> list[str]:
        """A text's tokens, as the model reads them."""
        return self.lexicon.tokenize(text)

    def words(self, text: str) -> list[str]:
        """A text's tokens, less its punctuation and signs."""
        return self.lexicon.words(text)

    def spell(self, caption: Caption) -> Caption:
        """A head's caption, whose text is tokens with spaces between them, as users get it."""
        if self.spelling:
            return respell(caption, self.spelling)
        return caption if self.lexicon.tokenizer == WORDS else close_up(caption)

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
            plural = self.words(self.class_names[category]) != names[0].singular.split()
        wanted = [name.plural if plural else name.singular for name in names]
        other = [name.singular if plural else name.plural for name in names]
        forms = [wanted[0], other[0], *wanted[1:], *other[1:]]
        return next((form for form in forms if form in self.trained_names), None)

    def is_novel(self, category: int) -> bool:
        """Whether the training captions named the class too seldom to learn it."""
        return self.trained_name(category) is None

    def to_json(self) -> str:
        """The stored form, which MODEL.CAPTION.LANGUAGE takes too."""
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
        if self.category_ids:
            record["category_ids"] = self.category_ids
        if self.lexicon.tokenizer != WORDS:
            record |= {"version": 2, "tokenizer": self.lexicon.tokenizer}
        if self.spelling:
            record |= {"version": 3, "spelling": asdict(self.spelling)}
        return json.dumps(record, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Language":
        """The reverse of `to_json`."""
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
                record.get("tokenizer", WORDS),
            ),
            record["trained_names"],
            record["supercategories"],
            {
                name: np.frombuffer(base64.b64decode(data), "<f4").astype(np.float32)
                for name, data in record["name_vectors"].items()
            },
            record.get("category_ids", []),
            Spelling(**record["spelling"]) if "spelling" in record else None,
        )
