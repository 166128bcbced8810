"""`detcap fit`"""

import argparse
import os
import shlex

from ..engine.experiment import run_experiment
from ..engine.folder import check_folder, has_checkpoint
from ..engine.own_data import own_data_config
from ..engine.setup import ready
from ..utils.outputs import strings_in
from ..utils.stored import weights_file


def run(args: argparse.Namespace) -> None:
    """Train heads on the user's detector."""
    inputs = [weights_file(args.detector_weights), *strings_in(vars(args))]
    fresh = not (args.resume and has_checkpoint(args.output))
    check_folder(args.output, inputs, fresh=fresh, option="--output")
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
    run_experiment(ready(cfg), resume=args.resume)
    best = os.path.join(args.output, "model_best.pth")
    print(f"Done. Try it: detcap caption --weights {shlex.quote(best)} PHOTO")
