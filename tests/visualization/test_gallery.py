"""The gallery in a real browser."""

import os
import re
import shutil
import sys

import pytest
from selenium import webdriver

from detcap import Caption, Grounding
from detcap.visualization.gallery import write_worst_first
from tests.helpers import photo

MARKUP = '<img src=x onerror="document.title=1">&amp;'


@pytest.fixture
def page(tmp_path):
    words = [
        Grounding("dog", (2, 5), MARKUP, (0, 16, 48, 64), 0),
        Grounding("cat", (12, 15), "cat", (48, 0, 96, 32), 1),
    ]
    records = {}
    for image, name in enumerate(["good.png", f"{MARKUP}.png"]):
        photo(image).save(tmp_path / name)
        records[image] = {"file_name": str(tmp_path / name), "captions": [MARKUP]}
    text = f"a dog and a cat {MARKUP}"
    written = {i: [Caption(text, 0, "", words, confidence=0.9 - i / 2)] for i in records}
    write_worst_first(tmp_path / "g.html", records, written, {"CIDEr": {0: 90, 1: 10}}, 9)
    return tmp_path / "g.html"


def test_it_needs_no_other_file_and_shows_the_worst_first(page):
    html = page.read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', html)) == {"data:"}
    assert re.findall(r"CIDEr ([\d.]+)", html) == ["10.0", "90.0"]


def test_a_page_is_kept_if_no_photo_can_be_read(page):
    before, records = page.read_bytes(), {0: {"file_name": "mistyped/a.png", "captions": []}}
    write_worst_first(page, records, {0: [Caption("a dog", 0, "")]}, {}, 9)
    assert page.read_bytes() == before


@pytest.mark.slow
def test_pointing_lights_a_box_markup_stays_text_and_photos_can_be_sorted(page):
    if not (driver := shutil.which("geckodriver")):
        pytest.skip("needs Firefox and geckodriver, which `make test` installs")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = (
        shutil.which("firefox", path=f"{driver.rpartition('/')[0]}/FirefoxApp") or ""
    )
    # conda-forge's Firefox brings no GTK, but the Python environment has one for OpenCV and Java.
    env = os.environ | {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    with webdriver.Firefox(options, webdriver.FirefoxService(driver, env=env)) as browser:
        browser.get(page.as_uri())

        def select(selector):
            return browser.find_elements("css selector", selector)

        assert browser.title == "Grounded captions" and len(select("img")) == 2
        assert select("figcaption")[0].text.count(MARKUP) == 3 and not select(".lit")
        frame = select("img")[0].rect
        for word, expected in zip(
            select(".word"), ([0, 16, 48, 48], [48, 0, 48, 32]), strict=False
        ):
            webdriver.ActionChains(browser, duration=0).move_to_element(word).perform()
            (box,) = (x.rect for x in select(".box.lit"))
            place = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
            assert place == pytest.approx(expected, abs=1)
        for choice, expected in (1, ["90", "40"]), (2, ["40", "90"]), (1, ["90", "40"]):
            select("option")[choice].click()
            assert re.findall(r"confidence\s(\d+)%", select("main")[0].text) == expected
