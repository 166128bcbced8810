#!/usr/bin/env python
"""Draw a trained model's grounded captions on the first images of its first test set."""

import argparse
import itertools
from pathlib import Path

from detectron2.data.detection_utils import read_image
from PIL import Image

from detcap import CaptionTrainer
from detcap.engine.setup import load_config, silence_known_noise
from detcap.predict.draw import draw_captions


def main(args: argparse.Namespace) -> None:
    silence_known_noise()
    cfg = load_config(args.config_file, args.opts)
    model = CaptionTrainer.load_trained(cfg)
    folder = Path(cfg.OUTPUT_DIR, "drawn")
    folder.mkdir(parents=True, exist_ok=True)
    loader = CaptionTrainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])
    for number, item in enumerate(
        itertools.islice(itertools.chain.from_iterable(loader), args.count)
    ):
        captions = model([item])[0]["captions"]
        path = folder / f"{number:03}_{Path(item['file_name']).stem}.png"
        draw_captions(Image.fromarray(read_image(item["file_name"], "RGB")), captions).save(path)
        print(f"{path}: {' | '.join(caption.text for caption in captions)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("--count", type=int, default=8, help="number of images (default: 8)")
    parser.add_argument("opts", nargs=argparse.REMAINDER, help="overrides: KEY VALUE ...")
    main(parser.parse_args())
