"""Fit the noise for training without pixels to a detector's results on labelled images.

The detector should not have been trained on these images, and should report scores down to 0.3.
"""

import argparse
import json

from detcap.data.box_noise_fit import fit_box_noise
from detcap.data.readers.coco import read_instances
from detcap.data.readers.results import load_detections
from detcap.utils.files import write_whole
from detcap.utils.outputs import Kind, Output, check_outputs

NOISE = Kind("a fit of box noise", lambda file: b'"box_noise_version"' in file.read(64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", help="true boxes, in COCO's format")
    parser.add_argument("results", help="the detector's boxes, in COCO's results format")
    parser.add_argument("output", help="the JSON file to write")
    args = parser.parse_args()
    try:
        check_outputs([Output("OUTPUT", args.output, NOISE)], [args.instances, args.results])
        truth = read_instances(args.instances)
        names = {category["id"]: category["name"] for category in truth.categories}
        found = load_detections(args.results, names, truth.records)
        fit = fit_box_noise(truth.records, found, list(names.values()))
        with write_whole(args.output) as file:
            file.write(json.dumps(fit, separators=(",", ":")).encode() + b"\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
