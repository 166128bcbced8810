"""`detcap fit`"""

import argparse
import os
import shlex

from ..engine.experiment import main
from ..engine.own_data import own_data_config
from ..utils.files import write_whole


def run(args: argparse.Namespace) -> None:
    cfg = own_data_config(
        args.detector_config,
        args.detector_weights,
        images=args.images,
        captions=args.captions,
        instances=args.instances,
        classes=args.classes,
        synonyms=args.synonyms,
        heads=args.head,
        output=args.output,
        overrides=args.opts,
    )
    path = os.path.join(args.output, "config.yaml")
    with write_whole(path) as file:
        file.write(cfg.dump().encode())
    main(argparse.Namespace(config_file=path, opts=[], resume=args.resume, eval_only=False))
    best = os.path.join(args.output, "model_best.pth")
    print(f"Done. Try it: detcap caption --weights {shlex.quote(best)} PHOTO")
