import pytest

from detcap.text.inflection import both_numbers, is_plural, plural_of
from detcap.text.language import Language
from detcap.text.lexicon import build_lexicon
from detcap.text.names import MAX_NAMES, read_names
from detcap.text.substitutes import learned_names, learned_nouns
from detcap.text.tokenizer import article

CLEAN = (("forklift",), ("pallet jack",))


@pytest.mark.parametrize(
    "text",
    [
        "forklift\npallet jack",
        "forklift, pallet_jack,",
        "# ours\r\n\r\n- forklift\r\n- pallet  jack  # manual\r\nForklift\r\n",
        '0,"forklift"\n1,"pallet jack"',
        "forklift . pallet jack .",
        "a forklift. a pallet jack.",
        "a photo of a forklift, A close-up picture of the pallet jack (manual)",
        "0 forklift\n1 pallet jack",
        "forklift 1\npallet jack 2",
        "n03384352 forklift\nn03879116 pallet jack",
        "LabelName,DisplayName\n/m/01a,forklift\n/m/02b,pallet jack",
        "id;name;colour\n4;forklift;red\n7;pallet jack;blue",
        "Nr,Bezeichnung\n1,forklift\n2,pallet jack",
        "Our stock\n\nid,name\n1,forklift\n2,pallet jack",
        "Class name\nforklift\npallet jack",
        pytest.param("forklift" + "\n" * 30_000 + "pallet jack", id="blank rows"),
        "1. forklift\n2. pallet jack",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_as_people_type_and_save_them(text, encoding, tmp_path):
    (file := tmp_path / "names").write_bytes(text.encode(encoding))
    assert read_names(text) == read_names(file) == read_names(str(file)) == CLEAN
    assert read_names(CLEAN) == read_names(["forklift", "pallet jack"]) == CLEAN


@pytest.mark.parametrize(
    "objects, message",
    [
        ("absent.txt", "absent.txt"),
        (" , ", "no names"),
        ([], "no names"),
        (["yak", 3], "3 is not a name"),
        ("yak | harp", "not a name in words"),
        ("yak=1", "not a name in words"),
        ("label\nbox", "line 1, 'label', may be a header"),
        (7, "objects is 7"),
        ('["yak", "harp"]', "looks like JSON"),
        ("z b c d e f g h i", "commas or line breaks"),
        ([f"part {i}" for i in range(MAX_NAMES + 1)], "5,000"),
    ],
    ids=lambda x: str(x)[:12],
)
def test_bad_names(objects, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_names(objects)


def test_what_belongs_to_a_name_stays():
    names = ["St. Bernard", "8 ball", "3.5 mm jack", "1/2 inch bolt", "t-shirt", "M&M", "label"]
    for mark in ", ", "\n":
        assert read_names(mark.join(names)) == tuple((x,) for x in names)
    assert read_names("n00000101 yak, wild ox\nn00000102 harp") == (("yak", "wild ox"), ("harp",))


def test_lvis_has_every_category_and_its_synonyms():
    from detectron2.data.datasets.lvis_v1_categories import LVIS_CATEGORIES

    things = read_names("LVIS")
    names = {name for thing in things for name in thing}
    listed = {x.replace("_", " ") for category in LVIS_CATEGORIES for x in category["synonyms"]}
    assert {x for x in listed if "(" not in x} <= names and "(" not in "".join(names)
    assert ("aerosol can", "spray can") in things and read_names(things) == things


@pytest.mark.parametrize(
    "pair",
    "banana/bananas camera/cameras canvas/canvases atlas/atlases lens/lenses bus/buses "  # noqa: SIM905
    "wolf/wolves ottoman/ottomans deer/deer ski/skis".split(),
)
def test_a_name_in_either_number(pair):
    singular, plural = pair.split("/")
    assert both_numbers(singular) == (singular, plural) and plural_of(singular) == plural
    assert plural_of(plural) == plural or plural.endswith("ses")
    if not plural.endswith("ses"):  # inflect cannot tell "lenses" from "horses"
        assert both_numbers(plural) == (singular, plural)


def test_plurals_keep_capitals():
    names = ["SUV", "Forklift", "bottle of wine", "R2"]
    assert list(map(plural_of, names)) == ["SUVs", "Forklifts", "bottles of wine", "R2"]
    assert all(map(is_plural, ["bananas", "jeans", "blue scissors", "geese"]))
    assert not any(map(is_plural, ["sheep", "Lucas", "bus", "canvas", "pair of shoes"]))


def test_articles_go_by_sound():
    phrases = "an accordion, a ewer, an hourglass, a hamster, a ukulele, an urn, an MRI scanner, "
    phrases += "a UFO, an x-ray, a xylophone, an 8 ball, a one-piece, an Otter, an éclair, "
    phrases += "an HDMI cable, a UPS truck, an LED, a LEGO brick, a SKI, an usher, a unicycle"
    for phrase in phrases.split(", "):
        assert article(phrase.partition(" ")[2]) == phrase.split()[0], phrase


def test_a_class_whose_name_is_a_plural_in_as():
    (mention,) = build_lexicon(["bananas"]).find("a banana")
    assert not mention.plural


def test_learned_nouns_are_not_only_classes():
    captions = ["a dog sits by a guitar", "dogs sit near towers", "a puppy sitting on a tower"]
    language = Language.from_captions(captions, ["dog", "cat"])
    assert learned_names(language) == ["dog", "puppy"]
    assert learned_nouns(language) == ["guitar", "tower"]
