"""Captions for any model that has feature maps and boxes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batching.detections import checked_detections, from_instances
from ..batching.images import Input, image_sizes
from ..batching.requests import Request, RequestEncoder
from ..batching.scene import Scene
from ..batching.searches import Searches, with_searches
from ..batching.training import StockInputs, TargetEncoder
from ..config import one_of, within
from ..layers.copies import cast_together
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, to_device
from ..structures import (
    Caption,
    CaptionTargets,
    Losses,
    Maps,
    PaddedDetections,
    Regions,
    Requests,
    SearchOptions,
)
from ..text.language import Language
from ..text.substitutes import Substitutes
from .branch_heads import Heads, heads_of_config, named_heads
from .heads import CaptionHead
from .heads.base import search_options
from .namer import Named, Namer
from .pretrained import Pretrained
from .regions import RegionPooler, shape_of
from .self_critical import SelfCritical
from .steering import steer
from .stored_language import StoredLanguage
from .stored_notes import Notes
from .tagger import WordTagger, gendered_words

_KEY = "MODEL.CAPTION"
_USUAL_STEPS = 21  # 20 words and an end
MAX_SEARCH = 3072 * _USUAL_STEPS  # sentences times steps in one search, which bounds its memory


class CaptionIds(NamedTuple):
    """What a batch's searches find, before it is turned into text."""

    regions: Tensor  # (B, R) each region's detection, or -1
    picked: Tensor  # (B, G) likewise for the guides' boxes
    heads: dict[str, Any]  # what each head's search returns
    tags: Tensor | None = None  # (B, V) the tagger's log-odds
    named: Named | None = None


class CaptionBranch(Pretrained):
    """Caption heads on a model's feature maps and detections, as one module.

    It pools regions, makes targets of the inputs' "captions", reads their requests, and decodes.
    Its state dict carries the language. `from_pretrained` gives trained heads.
    """

    _of_a_gender: Tensor

    @configurable
    def __init__(
        self,
        language: Language,
        input_shape: dict[str, ShapeSpec],
        in_feature: str | None = None,
        heads: Heads = ("NBT",),
        *,
        options: SearchOptions | None = None,
        top_beams: int = 1,
        captions_per_image: int = 5,
        source: str = "detector",
        classes: Sequence[str] = (),
        held_out: Sequence[str] = (),
        substitutes: Sequence[Sequence[str]] = (),
        word_vectors: str = "",
        gendered: bool = True,
        self_critical: SelfCritical | None = None,
        tagger: WordTagger | None = None,
        namer: Namer | None = None,
        cuda_graph: bool = True,
        config: CfgNode | None = None,
        **regions: Any,
    ) -> None:
        """
        Args:
            input_shape: the feature maps' shapes, as from `backbone.output_shape()`.
            in_feature: the map to pool regions from. Default: the coarsest. "": none.
            heads: names in CAPTION_HEADS_REGISTRY, which get the papers' sizes, or built heads.
                A mapping names them.
            options: the search of calls that give none. Captions are cut to its `max_length`.
            top_beams, captions_per_image, source, classes, held_out, substitutes, word_vectors,
                gendered: as the config keys of these names.
            tagger, namer: for heads that were built to read tags.
            cuda_graph: on a GPU, replay the search of a call as a graph.
            config: the one that the parts were built from, which `save_pretrained` keeps.
            regions: `max_regions`, `score_thresh`, `test_score_thresh`, `nms_thresh`,
                `grid_size`, and `grad_scale`, the factor on gradients that enter the maps.
        """
        super().__init__()
        if in_feature is None:
            in_feature = max(input_shape, key=lambda name: input_shape[name].stride, default="")
        self.options = options or SearchOptions()
        self.top_beams = within(f"{_KEY}.TOP_BEAMS", top_beams, 1, self.options.beam_size)
        self.caption_language = StoredLanguage(language)
        self.region_pooler = RegionPooler(in_feature, input_shape, **regions)
        heads = named_heads(heads, language, self.region_pooler, self.options.max_length)
        self.caption_heads: Any = nn.ModuleDict(heads)
        self.caption_tagger, self.caption_namer, self.self_critical = tagger, namer, self_critical
        for name, head in self.caption_heads.items():
            if self_critical is not None:
                if name in self_critical.heads and not head.self_critical:
                    raise ValueError(f"{_KEY}.SELF_CRITICAL.HEADS: {name} cannot train on rewards")
                head.requires_grad_(name in self_critical.heads)

        one_of(f"{_KEY}.SOURCE", source, ["detector", "ground_truth", "none"])
        for name in classes:
            language.class_index(name, f"{_KEY}.REGIONS.CLASSES")
        self.target_encoder = TargetEncoder(
            language,
            self.options.max_length,
            within(f"{_KEY}.CAPTIONS_PER_IMAGE", captions_per_image, 1),
            [language.class_index(name, f"{_KEY}.HELD_OUT") for name in held_out],
        )
        self.source, self.classes, self.gendered = source, classes, gendered
        self.register_buffer("_of_a_gender", gendered_words(language).any(0), persistent=False)
        self.substitutes = Substitutes(language, substitutes, word_vectors)
        self.execution, self.graphs = Execution(cuda_graph=cuda_graph), GraphCache()
        self.notes = Notes(config, held_out, substitutes, captions_per_image)
        self.searches()  # a head may refuse the options

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], language: Language
    ) -> dict[str, Any]:
        options, regions = cfg.MODEL.CAPTION, cfg.MODEL.CAPTION.REGIONS
        shape = shape_of(regions.IN_FEATURE, input_shape)
        keys = "TOP_BEAMS CAPTIONS_PER_IMAGE SOURCE HELD_OUT SUBSTITUTES WORD_VECTORS GRAD_SCALE"
        region_keys = "IN_FEATURE SCORE_THRESH NMS_THRESH GRID_SIZE CLASSES"
        return {
            **{key.lower(): options[key] for key in keys.split()},
            **{key.lower(): regions[key] for key in region_keys.split()},
            "gendered": options.GENDERED,
            "max_regions": regions.MAX_PER_IMAGE,
            "test_score_thresh": regions.SCORE_THRESH_TEST,
            "language": language,
            "input_shape": input_shape,
            "heads": heads_of_config(cfg, shape, language),
            "options": search_options(cfg),
            "self_critical": SelfCritical.from_config(cfg, language),
            "tagger": WordTagger.from_config(cfg, language, shape.channels or 0),
            "namer": Namer.from_config(cfg, language, shape.channels or 0),
            "cuda_graph": options.CUDA_GRAPH,
            "config": cfg,
        }

    @property
    def language(self) -> Language:
        """The classes and words that the heads know."""
        return self.caption_language.language

    @property
    def request_encoder(self) -> RequestEncoder:
        """The reader of the inputs' requests, for the heads that the branch has now."""
        heads = self.caption_heads.values()
        return RequestEncoder(
            self.substitutes,
            accepted={key for head in heads for key in head.accepts},
            max_length=self.options.max_length,
            source=self.source,
            classes=self.classes,
            needs_truth=self.source == "ground_truth" or any(head.needs_truth for head in heads),
            present_from_captions=any(head.needs_mentions for head in heads),
        )

    def forward(
        self,
        features: Maps,
        instances: Sequence[Instances] | None,
        batched_inputs: Sequence[Input],
        options: SearchOptions | None = None,
    ) -> Any:
        """In training a dict of losses, and otherwise a list of `Caption` for each image.

        Args:
            features: the model's feature maps of the padded batch.
            instances: its detections in each image. None: the inputs' true "instances".
            batched_inputs: Detectron2's dicts, with "captions" in training, and any requests.
            options: the search to make, in place of the usual one.
        """
        inputs, device = batched_inputs, next(self.parameters()).device
        if level := self.region_pooler.in_feature:
            one_of("the branch's in_feature", level, features)
        if self.training and not any("captions" in item for item in inputs):
            raise ValueError('no input has "captions" to train on; to write some, call `eval()`')
        found = checked_detections(instances, inputs, len(self.language.class_names))
        sizes = torch.tensor(image_sizes(inputs), device=device)
        if self.training:
            padded = to_device(from_instances(found), device)
            regions = self.region_pooler(features, padded, sizes, trim=True)
            return self.losses(regions, to_device(self.targets(inputs), device))

        requests = list(map(self.request_encoder.read, inputs))
        searches = self.searches(options)
        self.images_per_search(requests, searches)  # refuses a search that is too large
        found = [
            (x if r.given is None else r.given).to(device)
            for r, x in zip(requests, found, strict=True)
        ]
        encoded = to_device(self.encode(requests, searches), device)
        graphs = self.execution.uses_graphs(device)
        with torch.no_grad():
            # Regions have one shape whatever the image's, so the heads need few graphs.
            seen = self.regions(features, from_instances(found), sizes, encoded, eager=not graphs)
            eager = partial(self.run_heads, *seen, eager=True)
            self.graphs.watch(self)
            ids = self.graphs.run(self.run_heads, *seen, eager=eager) if graphs else eager()
        return [output["captions"] for output in self.decode(requests, found, ids)]

    def targets(self, inputs: Sequence[Input], fixed: bool = False) -> CaptionTargets:
        """The inputs' captions and true boxes as tensors, with `fixed` shapes for a graph."""
        targets = self.target_encoder(inputs, fixed)
        self.notes.learned_from(inputs if self.training else ())
        return targets._replace(inputs=StockInputs(inputs)) if self.self_critical else targets

    def losses(self, regions: Regions, targets: CaptionTargets) -> Losses:
        """Every head's losses. Only self-critical ones read from the device."""
        losses: Losses = {}
        regions = self._with_tags(regions)
        learning = [x for x, head in self.caption_heads.items() if _learns(head)]
        for name, head in self.caption_heads.items():
            if self.training and learning and name not in learning:
                continue
            if self.self_critical is None or not self.training:
                own = head(regions, targets)
            else:
                own = self._reward_losses(self.self_critical, name, regions, targets)
            losses |= {f"loss_{name.lower()}_{part}": loss for part, loss in own.items()}
        if not losses:
            raise ValueError(f"{_KEY}.SELF_CRITICAL.HEADS names none of {_KEY}.HEADS")
        return losses

    def searches(
        self, options: SearchOptions | None = None, heads: Sequence[str] | None = None
    ) -> Searches:
        """The heads to run (default: all), each with `options` or else its usual search."""
        names = self.caption_heads if heads is None else heads
        chosen = {x: self.caption_heads[one_of("head", x, self.caption_heads)] for x in names}
        return tuple((x, options or self._usual_search(head)) for x, head in chosen.items())

    def images_per_search(self, requests: Sequence[Request], searches: Searches) -> int:
        """How many images with these requests fit into one search. Raises if not even one does."""
        sizes = [1]
        for (name, options), request in itertools.product(searches, requests):
            count = self.caption_heads[name].hypotheses(request, options)
            sizes.append(count * max(options.max_length + 1, _USUAL_STEPS))
            if sizes[-1] > MAX_SEARCH:
                raise ValueError(
                    f"{name} would follow {count:,} sentences at once for one image, and "
                    f"{count * MAX_SEARCH // sizes[-1]:,} of {options.max_length} words is the "
                    "limit; ask for fewer guides, required words, samples or beams"
                )
        return MAX_SEARCH // max(sizes)

    def encode(self, requests: Sequence[Request], searches: Searches | None = None) -> Requests:
        """Parsed requests, and the searches to make, as the tensors and constants of a graph."""
        return with_searches(self.request_encoder.encode(requests), searches or self.searches())

    def search(
        self,
        features: Maps,
        found: PaddedDetections,
        sizes: Tensor,
        requests: Requests,
        eager: bool = False,
    ) -> CaptionIds:
        """From a batch's detections to its caption ids.

        Args:
            features: (B, channels, h, w) maps by name.
            found: (B, D) detections.
            sizes: (B, 2) heights and widths without the padding.
            requests: from `encode`.
            eager: allow reads from the device, which give the same ids with less work.
        """
        return self.run_heads(*self.regions(features, found, sizes, requests, eager), eager)

    def regions(
        self,
        features: Maps,
        found: PaddedDetections,
        sizes: Tensor,
        requests: Requests,
        eager: bool,
    ) -> tuple[Regions, Requests]:
        """The first half of `search`: the regions, and the requests with `picked` filled in."""
        picked = self.region_pooler.pick(features, found, sizes, requests.guides.boxes)
        found = found._replace(mask=found.mask & requests.allowed.gather(1, found.labels))
        regions = self.region_pooler(features, found, sizes, eager, requests.min_scores)
        return self._with_tags(regions), requests._replace(picked=picked)

    def run_heads(self, regions: Regions, requests: Requests, eager: bool = False) -> CaptionIds:
        """The second half of `search`, whose shapes do not depend on the images'."""
        assert requests.picked is not None
        found, banned = {}, None if self.gendered else self._of_a_gender
        seen, named = steer(regions, requests, self.caption_tagger, self.caption_namer, banned)
        for name, options in requests.searches:
            noise = requests.noise if options.samples else None
            own = requests._replace(options=options, noise=noise)
            with cast_together([self.caption_heads[name]], regions.scores):
                found[name] = self.caption_heads[name].search(seen, own, eager)
        return CaptionIds(
            regions.detection.masked_fill(~regions.mask, -1),
            requests.picked.detection.masked_fill(~requests.picked.mask, -1),
            found,
            None if regions.tags is None else regions.tags.logits,
            named,
        )

    def decode(
        self, requests: Sequence[Request], instances: Sequence[Instances], ids: CaptionIds
    ) -> list[dict[str, Any]]:
        """Turn a batch's ids into captions, on the host.

        Args:
            requests: each image's.
            instances: each image's detections, which are rescaled in place.
            ids: from `search`.

        Returns:
            Each image's "instances", "captions", and what its heads add.
        """
        ids, outputs = to_device(ids, "cpu"), []
        for i, (request, found) in enumerate(zip(requests, instances, strict=True)):
            mine = tree_map_only(Tensor, itemgetter(i), ids)
            scene = Scene.build(request, found, mine.regions, mine.picked)
            output: dict[str, Any] = {"instances": scene.instances, "captions": []}
            for name, own in mine.heads.items():
                head = self.caption_heads[name]
                for caption in head.decode(own, scene):
                    if self.caption_namer is not None:
                        caption = self.caption_namer.rename(caption, mine.named, scene)
                    caption = scene.finish(replace(caption, head=name), self.language)
                    output["captions"].append(self.rate(caption, mine))
                for key, value in head.extras(own).items():
                    output[f"{name}.{key}" if key in output else key] = value
            if self.caption_tagger is not None:
                output["keywords"] = self.caption_tagger.keywords(mine.tags, self._subject(mine))
            outputs.append(output)
        return outputs

    def rate(self, caption: Caption, ids: CaptionIds) -> Caption:
        """The caption with its `confidence`, given its image's rows of what `search` returned."""
        if self.caption_tagger is None or ids.tags is None:
            return caption
        confidence = self.caption_tagger.confidence(caption.text, ids.tags, self._subject(ids))
        return replace(caption, confidence=confidence, supported=confidence >= 0.5)

    def _subject(self, ids: CaptionIds) -> dict[str, float]:
        return self.caption_namer.subject(ids.named) if self.caption_namer and ids.named else {}

    def _with_tags(self, regions: Regions) -> Regions:
        if self.caption_tagger is None:
            return regions
        return regions._replace(tags=self.caption_tagger(regions.grid.mean(1)))

    def _usual_search(self, head: CaptionHead) -> SearchOptions:
        usual = head.default_options(self.options)
        widened = self.top_beams > 1 and not head.grounds
        return replace(usual, n_best=self.top_beams) if widened else usual

    def _reward_losses(
        self, critic: SelfCritical, name: str, regions: Regions, targets: CaptionTargets
    ) -> Losses:
        if name not in critic.heads:
            return {}
        plain = [self.request_encoder.plain(x) for x in image_sizes(targets.inputs.inputs)]
        requests = to_device(self.encode(plain, ((name, critic.options),)), regions.mask.device)
        requests = requests._replace(options=critic.options)
        return {"reward": critic.loss(self.caption_heads[name], regions, targets, plain, requests)}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()  # a branch that leaves the GPU gives their memory back
        return super()._apply(*args, **kwargs)


def _learns(head: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in head.parameters())
