import os

import numpy as np
import pytest
from PIL import Image

from detcap.data.folders import find_photos
from detcap.data.photos import UnreadablePhoto, read_photo
from tests.helpers import photo

PIXELS = np.asarray(photo())
# What a camera stores for each EXIF orientation, worked out from the standard's table.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def distance(path, expected):
    found = np.asarray(read_photo(path))
    assert found.shape == expected.shape and found.dtype == np.uint8
    return np.abs(found.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(path := tmp_path / f"x.{suffix}", exif=exif.tobytes())
    assert distance(path, PIXELS) < 20  # a wrong turn gives 80


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\xff\xff", b"Exif\0\0junk"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif_is_ignored(tmp_path, exif):
    photo().save(tmp_path / "x.png", exif=exif)
    assert distance(tmp_path / "x.png", PIXELS) == 0


@pytest.mark.parametrize(
    "mode, format",
    [("CMYK", "TIFF"), ("CMYK", "JPEG"), ("P", "GIF"), ("P", "PNG"), ("RGBA", "WEBP")],
)
def test_colour_modes_under_a_wrong_name(tmp_path, mode, format):
    image = photo().quantize() if mode == "P" else photo().convert(mode)
    image.save(tmp_path / "x.BMP", format)
    assert distance(tmp_path / "x.BMP", PIXELS) < 20


@pytest.mark.parametrize("dtype, white", [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_grey_of_any_depth(tmp_path, dtype, white):
    grey = PIXELS[..., 0]
    path = tmp_path / ("x.tiff" if white == 1 else "x.png")
    Image.fromarray((grey * (white / 255)).astype(dtype)).save(path)
    assert distance(path, np.stack([grey] * 3, -1)) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(tmp_path, mode):
    Image.new(mode, (4, 4)).save(tmp_path / "x.png", **({"transparency": 0} if mode == "P" else {}))
    assert distance(tmp_path / "x.png", np.full((4, 4, 3), 255)) == 0


def test_each_kind_of_bad_file_gives_its_cause(tmp_path):
    photo().save(tmp_path / "whole.jpg")
    whole = (tmp_path / "whole.jpg").read_bytes()
    size = whole.index(b"\xff\xc0") + 5
    contents = {
        "empty": b"",
        "truncated": whole[:-300],
        "not an image": b"<html>",
        "limit": whole[:size] + b"\xea\x60\xea\x60" + whole[size + 4 :],  # 60,000 pixels square
    }
    for number, (cause, content) in enumerate(contents.items()):
        (tmp_path / f"{number}.jpg").write_bytes(content)
        with pytest.raises(UnreadablePhoto, match=rf"{number}\.jpg: .*{cause}"):
            read_photo(tmp_path / f"{number}.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadablePhoto, match="not a regular file"):
        read_photo(tmp_path / "pipe.jpg")


def test_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "p/a.JPG",
        "p/[1].png",
        "p/s/a.JPG",
        "p/scan",
        "p/._a.JPG",
        "p/.git/x.png",
        "p/out/d.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo().save(name, "PNG")
    (tmp_path / "p/notes.txt").write_text("text")
    (tmp_path / "p/s/loop").symlink_to(tmp_path / "p")
    assert find_photos(["p", "./p/a.JPG"], "p/out") == [
        "p/[1].png",
        "p/a.JPG",
        "p/scan",
        "p/s/a.JPG",
    ]
    assert find_photos(["p/*.JPG", "p/[1].png"]) == ["p/a.JPG", "p/[1].png"]
    assert find_photos(["p/notes.txt", "gone*.jpg"]) == ["p/notes.txt", "gone*.jpg"]
