"""Scoring given sentences: their probability, their boxes, and each word's attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ..batching.scene import Located, Scene
from ..batching.training import TargetEncoder
from ..runtime.graphs import to_device
from ..structures import Caption, Grounding, Regions, Word
from ..text.language import Language
from ..text.lexicon import Mention
from ..text.tokenizer import detokenize, token_spans
from .heads.base import CaptionHead, WordScores

MAX_WORDS = 100
# A Transformer lays an image's sentences end to end, so its work grows with their square.
_AT_ONCE = 8
Span = tuple[int, int]


@dataclass
class _Sentence:
    caption: Caption
    words: list[str] = field(default_factory=list)  # as the decoder reads them
    spans: list[Span] = field(default_factory=list)
    candidates: dict[Mention, list[int]] = field(default_factory=dict)


@dataclass
class Scorer:
    """Scores sentences about one image with one head. `regions` have passed through `as_read`."""

    name: str
    head: CaptionHead
    language: Language
    regions: Regions
    scene: Scene

    def score(self, texts: Sequence[str]) -> list[Caption]:
        """The given sentences, each with its log-probability, groundings and words."""
        sentences = [self._read(Caption(x, 0.0, self.name), any_region=True) for x in texts]
        scored = (self._grounded(*found) for found in self._run(sentences))
        return [self.scene.complete(caption, self.language) for caption in scored]

    def explain(self, captions: Sequence[Caption]) -> list[Caption]:
        """The head's own captions, with their `words` filled in."""
        sentences = [self._read(caption, any_region=False) for caption in captions]
        return [replace(x.caption, words=self._words(x, own)) for x, own in self._run(sentences)]

    def _read(self, caption: Caption, any_region: bool) -> _Sentence:
        """With `any_region`, a name may be any region of its class, and otherwise only its own."""
        sentence, text, tokenize, at = _Sentence(caption), caption.text, self.language.tokenize, 0
        tokens = tokenize(text)
        spans = token_spans(text, tokens)
        replaced = [(tokenize(word), read.split()) for word, read in caption.substitutions.items()]
        while at < len(tokens):
            found = (x for x in replaced if x[0] and tokens[at : at + len(x[0])] == x[0])
            printed, read = next(found, ([tokens[at]], [tokens[at]]))
            sentence.words += read
            sentence.spans += [(spans[at][0], spans[at + len(printed) - 1][1])] * len(read)
            at += len(printed)
        only_marks = any_region and not self.language.words(text)
        if only_marks or not 0 < len(sentence.words) <= MAX_WORDS:
            raise ValueError(f"a text to score must have 1 to {MAX_WORDS} words: {text[:80]!r}")

        labels, seen = self.regions.labels[0].tolist(), list[int]()
        boxes = {word.span[0]: word.box for word in caption.groundings}
        for mention in self.language.lexicon.mentions(sentence.words):
            box = boxes.get(sentence.spans[mention.start][0])
            fitting = [
                r
                for r, thing in enumerate(self.scene.regions)
                if thing and labels[r] == mention.category
                if (thing.label == mention.category if any_region else thing.box == box)
            ]
            # As in search, no region is named twice.
            if fitting and (not any_region or seen.count(mention.category) < len(fitting)):
                sentence.candidates[mention] = fitting
            seen.append(mention.category)
        return sentence

    def _run(self, sentences: Sequence[_Sentence]) -> list[tuple[_Sentence, WordScores]]:
        encode, results = TargetEncoder(self.language, MAX_WORDS, _AT_ONCE), []
        for first in range(0, len(sentences), _AT_ONCE):
            some = sentences[first : first + _AT_ONCE]
            texts = [detokenize(sentence.words)[0] for sentence in some]
            targets = encode([{"image": torch.empty(0, 1, 1), "captions": texts}])
            candidates = targets.mask.new_zeros(*targets.words.shape, len(self.scene.regions))
            for c, sentence in enumerate(some):
                for mention, fitting in sentence.candidates.items():
                    candidates[0, c, mention.start, fitting] = True
            inputs = to_device((targets, candidates), self.regions.mask.device)
            scores = to_device(self.head.score(self.regions, *inputs), "cpu")
            for c, sentence in enumerate(some):
                own = WordScores._make(None if x is None else x[0, c] for x in scores)
                results.append((sentence, own))
        return results

    def _grounded(self, sentence: _Sentence, scores: WordScores) -> Caption:
        groundings, used, text = [], set(), sentence.caption.text
        for mention, fitting in sentence.candidates.items():
            free = [r for r in fitting if r not in used]  # surest first
            if scores.pointer is not None:
                free.sort(key=scores.pointer[mention.start].tolist().__getitem__, reverse=True)
            used.add(free[0])
            thing = self.scene.regions[free[0]]
            assert isinstance(thing, Located)
            span = sentence.spans[mention.start][0], sentence.spans[mention.end - 1][1]
            word = text[span[0] : span[1]]
            groundings.append(Grounding(word, span, thing.category, thing.box, thing.instance))
        total = float(scores.log_probs[: len(sentence.words) + 1].sum())
        words = self._words(sentence, scores)
        return replace(sentence.caption, score=total, groundings=groundings, words=words)

    def _words(self, sentence: _Sentence, scores: WordScores) -> list[Word]:
        words: dict[Span, Word] = {}
        for t, span in enumerate(sentence.spans):
            probability = math.exp(scores.log_probs[t])
            if span in words:  # a stand-in of several words
                probability *= words[span].probability
                words[span] = replace(words[span], probability=probability)
                continue
            weights = [] if scores.attention is None else scores.attention[t].tolist()
            pairs = [(x.box, y) for x, y in zip(self.scene.regions, weights, strict=False) if x]
            attention = tuple(sorted(pairs, key=lambda pair: -pair[1]))
            words[span] = Word(sentence.caption.text[slice(*span)], span, probability, attention)
        return list(words.values())
