#!/usr/bin/env python
"""Draw a trained model's grounded captions on the first images of its first test set."""

import argparse
import itertools
from pathlib import Path

from detcap import CaptionTrainer
from detcap.cli.outputs import check_outputs
from detcap.data.photos import read_photo
from detcap.engine.setup import load_config, silence_known_noise
from detcap.utils.files import suffixed
from detcap.visualization.drawings import draw_captions, save_drawing


def main(args: argparse.Namespace) -> None:
    """Write the drawings to OUTPUT_DIR/drawn."""
    silence_known_noise()
    cfg = load_config(args.config_file, args.opts)
    loader = CaptionTrainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])
    items = list(itertools.islice(itertools.chain.from_iterable(loader), args.count))
    photos = [item["file_name"] for item in items]
    names = [suffixed(f"{number:03}_{Path(x).stem}", ".png") for number, x in enumerate(photos)]
    paths = [Path(cfg.OUTPUT_DIR, "drawn", name) for name in names]
    # The folder is the run's own, so its earlier drawings are replaced.
    check_outputs([("OUTPUT_DIR", path) for path in paths], photos, overwrite=True)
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
