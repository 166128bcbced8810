#!/usr/bin/env python
"""Measure the ranges of DETR's ResNet that the package ships for int8. They hold no pixels."""

import argparse

import torch

from detcap import Captioner
from detcap.modeling.detectors import DetrOnDemand
from detcap.runtime.int8.calibration import measure, save_ranges, shipped_path
from detcap.runtime.int8.network import trace
from detcap.utils.files import write_whole


@torch.no_grad()
def main(photos: str) -> None:
    """Write the file into the package."""
    model = Captioner.from_pretrained("layout", precision="int8", calibration=photos).model
    assert isinstance(model.detector, DetrOnDemand)
    backbone = model.detector.load().backbone
    samples = model.inference.int8.samples(backbone)
    network = trace(backbone, samples[0])
    with write_whole(path := shipped_path(network.digest())) as file:
        file.write(save_ranges(measure(network, samples)))
    print(f"Wrote {path}, from {len(samples)} photos")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of training photos")
    main(parser.parse_args().photos)
