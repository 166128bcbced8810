import runpy
import sys

import cv2
import numpy as np
import pytest

from detcap import Captioner
from tests.helpers import ROOT, photo


def frames(path):
    video, found = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        found.append(frame[..., ::-1].copy())
    return found


def test_frames_are_captioned_as_photos_and_drawn(tiny_weights, tmp_path, monkeypatch, capsys):
    source, out = tmp_path / "a.avi", tmp_path / "b.mp4"
    writer = cv2.VideoWriter(str(source), cv2.VideoWriter.fourcc(*"MJPG"), 4, (192, 128))
    for seed in range(5):
        writer.write(np.asarray(photo(seed, (128, 192))))
    writer.release()
    arguments = source, out, "--every", 0.5, "--weights", tiny_weights
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    runpy.run_path(script := str(ROOT / "projects/video/caption_video.py"), run_name="__main__")
    results = Captioner.from_pretrained(tiny_weights)(frames(source)[::2])
    expected = [f"{i / 2:.2f} s: {x.text}" for i, x in enumerate(results)]
    assert capsys.readouterr().out.splitlines() == expected and len(expected) == 3
    drawn = frames(out)
    assert len(drawn) == 3 and drawn[0].shape == (128, 192, 3) and drawn[0][-3:].mean() > 200
    with pytest.raises(SystemExit, match="exists"):
        runpy.run_path(script, run_name="__main__")
