"""Add the images of a config's training sets to the record that weights carry.

Training does this by itself. It is for weights that were stored without such a record.
"""

import argparse
import json

import torch
from safetensors.torch import save

from detcap.checkpoint.origin import with_seen
from detcap.cli.outputs import check_arguments
from detcap.data.catalog import records_of
from detcap.data.seen import seen_in
from detcap.engine.setup import load_config
from detcap.utils.files import write_whole
from detcap.utils.stored import read_stored, weights_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, help="the config that trained them")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT")
    parser.add_argument("weights", help="a checkpoint or an export")
    parser.add_argument("out", help="a copy with the record, in the same format")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")
    args = parser.parse_args()
    source = weights_file(args.weights)
    check_arguments(args, "out", inputs=[source])
    stored, cfg = read_stored(source), load_config(args.config_file, args.opts)
    if "detcap" not in stored:
        parser.error(f"{args.weights} was not saved by detcap")
    sets = list(map(records_of, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS]))
    stored["detcap"] = with_seen(stored["detcap"], seen_in(sets))
    with write_whole(args.out) as file:
        if source.endswith(".safetensors"):
            file.write(save(stored["model"], {"detcap": json.dumps(stored["detcap"])}))
        else:
            torch.save(stored, file)
    print(f"{args.out}: {sum(map(len, sets)):,} images recorded")


if __name__ == "__main__":
    main()
