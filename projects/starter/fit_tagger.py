"""Fit a model's word tagger, and save the model as OUTPUT_DIR/with_tagger.pth.

It takes the arguments of main.py. The tagger learns from the photos of DATASETS.TRAIN, and from
DATASETS.TRAIN_LAYOUTS with simulated features. DATASETS.TEST calibrates its confidence.
"""

import argparse
import logging
from collections.abc import Sequence

import torch
from detectron2.engine import default_argument_parser
from fitting import logistic_regression, start
from simulated_features import Bridge, fit_bridge, read_photos, shares, training_photos, word_ids
from torch import Tensor
from torch.nn import functional as F

from detcap.data.build import build_test_loader, training_records
from detcap.modeling.search.penalties import FUNCTION_WORDS
from detcap.modeling.tagger import WordTagger
from detcap.runtime.execution import Execution
from detcap.structures import Record

logger = logging.getLogger("detcap")

STEPS, LAYOUTS, PHOTOS = 3000, 208, 48
# More noise than the bridge's own errors, since photos are not quite what it makes of words.
_LAYOUT_NOISE, _PHOTO_NOISE = 1.3, 1.0


def fit(tagger: WordTagger, bridge: Bridge, layouts: Tensor, ids: Tensor, features: Tensor) -> None:
    """Teach it each word's share of an image's captions.

    Args:
        tagger: is started anew.
        bridge: fitted to the photos.
        layouts, ids: the `word_ids` of images without pixels, and of the photos.
        features: (photos, channels).
    """
    words, hidden = tagger.words.weight.shape
    counts = torch.stack([shares(x, words).sum(0) for x in layouts.split(4096)])
    frequency = counts.sum(0) / len(layouts)
    tagger.prior.copy_(frequency.logit(1e-6))
    # It learns on whitened features, along the axes on which common words differ most.
    mean, (variances, axes) = features.mean(0), torch.linalg.eigh(features.T.cov())
    whiten = axes * (variances + variances.mean()).rsqrt()
    effects = bridge.weights[:words] @ whiten
    axes = torch.linalg.svd(effects * frequency[:, None] ** 0.25, full_matrices=False).Vh
    whiten = whiten @ axes.T
    widen, narrow = (x for x in tagger.refine if isinstance(x, torch.nn.Linear))
    for layer in tagger.embed, narrow, tagger.words:
        layer.weight.zero_()
        layer.bias.zero_()
    widen.reset_parameters()
    tagger.embed.weight.fill_diagonal_(1)
    tagger.words.weight.copy_(0.02 * effects @ axes[:hidden].T)

    first, *others = tagger.requires_grad_().parameters()
    groups = [{"params": [first], "lr": 1e-3}, {"params": others, "lr": 4e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.2, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 20, 1 - i / STEPS))
    has_bf16 = Execution().dtype(features.device, training=False) == torch.bfloat16
    for _ in range(STEPS):
        drawn, real = (
            layouts[torch.randint(len(layouts), [LAYOUTS])],
            torch.randint(len(ids), [PHOTOS]),
        )
        noisy = features[real] + _PHOTO_NOISE * bridge.errors(PHOTOS)
        inputs = torch.cat([bridge.draw(drawn, _LAYOUT_NOISE), noisy])
        targets = torch.cat([shares(drawn, words), shares(ids[real], words)])
        with torch.autocast("cpu", torch.bfloat16, has_bf16):
            logits = tagger.logits((inputs - mean) @ whiten)
        logits.backward((logits.detach().sigmoid() - targets) / len(targets))  # cross-entropy's
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    tagger.requires_grad_(False)
    tagger.embed.weight.copy_(tagger.embed.weight @ whiten.T)
    tagger.embed.bias.sub_(tagger.embed.weight @ mean)


def calibrate(
    tagger: WordTagger, records: Sequence[Record], features: Tensor, written: Sequence[str]
) -> None:
    """Fit its confidence to sentences that are taken to be true or false.

    A photo's references are true of it, and false of the most similar other photo. The model's own
    caption is true if its references have all of its content words but one.

    Args:
        tagger: fitted to other photos.
        records, features, written: of each photo.
    """
    logits, centred = tagger.logits(features), F.normalize(features - features.mean(0))
    neighbours = (centred @ centred.T).fill_diagonal_(-1).argmax(1).tolist()
    words, rows = tagger.language.words, []
    for photo, (record, own) in enumerate(zip(records, written, strict=True)):
        unmatched = set(words(own)).difference(
            FUNCTION_WORDS.split(), *map(words, record["captions"])
        )
        for text in record["captions"]:
            rows += [(text, photo, True), (text, neighbours[photo], False)]
            rows += [(own, photo, len(unmatched) <= 1)] * 2  # so that both kinds weigh the same
    inputs = torch.tensor([(tagger.support(text, logits[photo], {}), 1) for text, photo, _ in rows])
    tagger.calibration.copy_(logistic_regression(inputs, torch.tensor([x[2] for x in rows])))
    logger.info("The confidence's weights are %s", tagger.calibration.tolist())


def main(args: argparse.Namespace) -> None:
    trainer, cache = start(args)
    cfg, model, tagger = trainer.cfg, trainer.model, trainer.model.branch.caption_tagger
    photos = read_photos(model, cache, training_photos(cfg))
    layouts = [x["captions"] for x in training_records(cfg)[-1]]
    fit(tagger, fit_bridge(model, *photos), word_ids(model.language, layouts), *photos)

    batches = list(build_test_loader(cfg, cfg.DATASETS.TEST[0], cache))
    records = [x for batch in batches for x in batch]
    written = [x["captions"][0].text for batch in batches for x in model.eval()(batch)]
    ids, features = read_photos(model, cache, records)
    calibrate(tagger, records, features, written)
    logits, targets = tagger.logits(features), shares(ids, len(tagger.prior))
    before, after = (
        F.binary_cross_entropy_with_logits(x, targets) * len(tagger.prior)
        for x in (tagger.prior.expand_as(logits), logits)
    )
    logger.info("On %s the tagger gains %.2f nats a caption", cfg.DATASETS.TEST[0], before - after)
    trainer.checkpointer.save("with_tagger", resume_from=False)


if __name__ == "__main__":
    main(default_argument_parser().parse_args())
