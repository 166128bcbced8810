"""Caption a video's frames, and draw the captions on a copy of it."""

import argparse
import math
import os
from collections.abc import Iterator

import cv2
import numpy as np

from detcap import Captioner, CaptionVisualizer


def frames_of(video: cv2.VideoCapture, step: int) -> Iterator[np.ndarray]:
    """Every `step`-th frame, in RGB."""
    number = 0
    while video.grab():
        if number % step == 0:
            yield cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)
        number += 1


def main(args: argparse.Namespace) -> None:
    """Print each chosen frame's time and caption."""
    video = cv2.VideoCapture(os.path.abspath(args.video))
    if not video.isOpened() or not (rate := video.get(cv2.CAP_PROP_FPS)) > 0:
        raise SystemExit(f"cannot read {args.video} as a video")
    if args.out and os.path.exists(args.out):
        raise SystemExit(f"{args.out} exists; name another output")
    captioner, copy = Captioner.from_pretrained(args.weights), None
    step = max(1, math.floor(args.every * rate + 0.5))
    for index, frame in enumerate(frames_of(video, step)):
        result = captioner(frame)
        print(f"{index * step / rate:.2f} s: {result.text}")
        if args.out:
            drawn = CaptionVisualizer(frame).draw_captions(result.captions).get_image()
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), drawn.shape[1::-1]
            copy = copy or cv2.VideoWriter(args.out, codec, rate / step, size)
            if not copy.isOpened():
                raise SystemExit(
                    f"cannot write {args.out}; name an .mp4 file in an existing folder"
                )
            copy.write(cv2.cvtColor(drawn, cv2.COLOR_RGB2BGR))
    if copy:
        copy.release()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("out", nargs="?", help="an .mp4 file for the captioned frames")
    parser.add_argument("--every", type=float, default=1, metavar="SECONDS", help="0: all frames")
    parser.add_argument("--weights", help="default: the starter")
    main(parser.parse_args())
