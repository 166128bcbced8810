import functools
import http.server
import os
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detcap.data.folders import find_photos
from detcap.data.photos import UnreadablePhoto, photo_size, read_photo, upright_rgb
from detcap.utils.reading import local_path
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
    assert photo_size(str(path)) == photo().size
    for opened in Image.open(path), read_photo(path):
        assert np.array_equal(upright_rgb(opened), read_photo(path))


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


def linear_profile(space):
    """An ICC profile of linear light; as RGB, with sRGB's red and blue primaries swapped."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(x * 65536) for x in values))

    white, line = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {b"wtpt": white, b"kTRC": line}
    if space == b"RGB ":
        tags = {b"wtpt": white, b"rTRC": line, b"gTRC": line, b"bTRC": line}
        tags[b"bXYZ"] = xyz(0.43607, 0.22249, 0.01392)
        tags[b"gXYZ"] = xyz(0.38515, 0.71687, 0.09708)
        tags[b"rXYZ"] = xyz(0.14307, 0.06061, 0.71410)
    table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, end, len(data))
        end += len(data)
    header = struct.pack(">I4xI4s4s4s12x4s28x", end, 2 << 24, b"mntr", space, b"XYZ ", b"acsp")
    return (header + white[8:]).ljust(128, b"\0") + table + b"".join(tags.values())


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA"])
def test_colour_profiles_are_converted_to_srgb_once(tmp_path, mode):
    image = photo().quantize() if mode == "P" else photo().convert(mode)
    profile = linear_profile(b"GRAY" if "L" in mode else b"RGB ")
    image.save(path := tmp_path / "x.png", icc_profile=profile)
    light = np.asarray(image.convert("RGB"))[..., ::-1] / 255
    srgb = 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    assert distance(path, srgb) < 1
    assert np.array_equal(upright_rgb(read_photo(path)), read_photo(path))
    assert np.array_equal(upright_rgb(Image.open(path)), read_photo(path))


@pytest.mark.parametrize("profile", [b"junk", linear_profile(b"GRAY")], ids=["junk", "grey"])
def test_a_profile_that_does_not_fit_is_ignored(tmp_path, profile):
    photo().save(tmp_path / "x.png", icc_profile=profile)
    assert distance(tmp_path / "x.png", PIXELS) == 0


def test_each_kind_of_bad_file_gives_its_cause(tmp_path):
    photo().save(tmp_path / "whole.jpg")
    whole = (tmp_path / "whole.jpg").read_bytes()
    size = whole.index(b"\xff\xc0") + 5
    contents = {
        "empty": b"",
        "truncated": whole[:-300],
        "not an image": b"<html>",
        "a video": b"\0\0\0\x18ftypmp42" + bytes(20),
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
        "p/@eaDir/a.JPG/thumb.jpg",
        "p/#recycle/e.jpg",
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


def test_a_thumbnail_is_not_the_photo(tmp_path):
    photo().resize((8, 6)).save(tmp_path / "x.NEF", "TIFF", tiffinfo={254: 1})
    with pytest.raises(UnreadablePhoto, match="raw file"):
        read_photo(tmp_path / "x.NEF")


def test_addresses_are_told_apart_and_no_photo_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for host in "one", "two":
        (tmp_path / host).mkdir()
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / host)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            try:
                url = f"http://127.0.0.1:{server.server_port}/a.png"
                for size in (4, 4), (5, 5):
                    Image.new("L", size).save(tmp_path / host / "a.png")
                    assert read_photo(url).size == size
                (tmp_path / host / "a.png").write_text(host)
                assert Path(local_path(url)).read_text() == host
            finally:
                server.shutdown()
