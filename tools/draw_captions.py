#!/usr/bin/env python
"""Draw a trained model's grounded captions on the first images of its first test set."""

import argparse
import itertools
from pathlib import Path

from detcap import CaptionTrainer
from detcap.data.photos import read_photo
from detcap.engine.setup import load_config, silence_known_noise
from detcap.predict.draw import draw_captions
from detcap.utils.files import suffixed
from detcap.utils.outputs import DRAWING, Output, check_outputs
from detcap.visualization.drawings import save_drawing


def main(args: argparse.Namespace) -> None:
    """Write the drawings to OUTPUT_DIR/drawn."""
    silence_known_noise()
    cfg = load_config(args.config_file, args.opts)
    loader = CaptionTrainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])
    items = list(itertools.islice(itertools.chain.from_iterable(loader), args.count))
    photos = [item["file_name"] for item in items]
    names = [suffixed(f"{number:03}_{Path(x).stem}", ".png") for number, x in enumerate(photos)]
    paths = [Path(cfg.OUTPUT_DIR, "drawn", name) for name in names]
    check_outputs([Output("OUTPUT_DIR", path, DRAWING) for path in paths], photos)
    model = CaptionTrainer.load_trained(cfg)
    for item, path in zip(items, paths, strict=True):
        captions = model([item])[0]["captions"]
        save_drawing(draw_captions(read_photo(item["file_name"]), captions), path)
        print(f"{path}: {' | '.join(caption.text for caption in captions)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("--count", type=int, default=8, help="number of images (default: 8)")
    parser.add_argument("opts", nargs=argparse.REMAINDER, help="overrides: KEY VALUE ...")
    main(parser.parse_args())
