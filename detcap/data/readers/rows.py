"""A row of a references or results file, and the one list of its columns' names."""

import ast
import functools
import json
import ntpath
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...utils.reading import clean_caption, id_key
from ..folders import is_photo
from ..matching import Reference
from ..photos import EXTENSIONS

_MAX_NAME = 2048
# The bound keeps a line that is full of suffixes from taking quadratic time.
PHOTO = rf".{{1,{_MAX_NAME}}}?(?i:{'|'.join(map(re.escape, EXTENSIONS))})"
# A caption's number after a photo's name, as in "a.jpg#0" and "a.jpg#enc#0".
TOKEN = r"(?:#[A-Za-z]+)?#\d+"

# Names are compared in lower case, with spaces for punctuation. Each list has the best first.
_ID_COLUMN = r"(image|img|photo) ?id"
_PHOTO_COLUMNS = (
    r"((image|img|photo|picture) ?)?(file ?(name|path)?|path)",
    r"(image|img|photo|picture)s?( ?name)?|name",
    _ID_COLUMN,
)
_CAPTION_COLUMNS = (
    r"(caption|sentence)s?(?: ?\d+| [a-z]| text| strs?)?",
    r"(description|alt|text)(?:s| ?text)?(?: ?\d+)?",
    r"(comment)s?(?: ?\d+)?",
    r"(raw|answer|reference|conversation|message)s?(?: strs)?",
)
# In results, what a system wrote may lie beside what it was given and what people wrote.
_OUTPUT = r"pred(icted|iction)?|gen(erated|eration)?|hyp(othesis)?|candidate|output|response|result"
_OUTPUT_COLUMN = rf"(model )?({_OUTPUT})s?( (caption|text|sentence)s?)?"
_NO_OUTPUT = (
    r"\b(ref|reference|gt|truth|target|gold|label|human|original|prompt|question|instruction|query"
    r"|token|tokenized|note|title|license)s?\b"
)

_PARTS = {"train": "train", "training": "train", "restval": "train", "test": "test"}
_PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*(?:,\s*)?)*\]")
_PRINTED_OBJECT = re.compile(r"""(?:\[\s*)?\{\s*["']\w[^"'\n]*["']\s*:""")
_NUMBERED_PHOTO = re.compile(rf"({PHOTO}){TOKEN}")
_IS_PHOTO = -1


class Keys(NamedTuple):
    """The user's choice of the keys or columns that hold the caption and name the photo."""

    caption: str | None = None
    photo: str | None = None
    optional: bool = False
    """Whether a file may lack them, as when one option serves both references and results."""
    of_results: bool = False
    """Set by the reader of results, which have one caption a row."""

    @property
    def are_chosen(self) -> bool:
        """Whether the user named a key, which rules out the formats that have none."""
        return bool(self.caption or self.photo)


USUAL_KEYS = Keys()


class UnknownColumns(ValueError):
    """It cannot be told which keys or columns of a file hold its captions and photos."""


class Row(NamedTuple):
    """One line or object of a file."""

    where: str
    photo: str
    captions: list[str]
    split: str | None = None
    image_id: Any = None
    """The id that is given beside the photo's name."""
    row_id: Any = None
    """A plain "id", which may be the photo's or the caption's."""
    caption_cells: Sequence[Any] = ()


class Columns(NamedTuple):
    """Positions among a table's columns or an object's keys."""

    photo: int | None
    captions: Sequence[int]
    split: int | None = None
    image_id: int | None = None
    row_id: int | None = None
    photo_rivals: Sequence[int] = ()
    caption_rivals: Sequence[int] = ()
    """Other columns that may as well be meant."""

    @property
    def complete(self) -> bool:
        """Whether there is both a photo and a caption."""
        return self.photo is not None and bool(self.captions)


def find_columns(header: Iterable[str], sample: Iterable[Any], keys: Keys = USUAL_KEYS) -> Columns:
    """Tell which columns hold what, by their names and by one row's values.

    Args:
        header: a table's headers, or an object's keys.
        sample: the first row of data, or the object's values.
        keys: the user's choice, which decides.
    """
    return _columns(tuple(header), tuple(map(_kind, sample)), keys)


def check_columns(
    where: str, header: Sequence[str], sample: Sequence[Any], keys: Keys = USUAL_KEYS
) -> Columns:
    """`find_columns`, but raises `UnknownColumns` unless the photo and the caption are clear."""
    columns = find_columns(header, sample, keys)
    _check_caption(where, header, columns, keys.caption)
    if columns.photo is None:
        raise missing_key(where, "photo", keys.photo, header)
    if columns.photo_rivals:
        photos = [columns.photo, *columns.photo_rivals]
        if len({ntpath.basename(_photo_name(where, sample[i])) for i in photos}) > 1:
            raise _ambiguous(where, "photo", header, photos)
    return columns


def make_row(where: str, cells: Sequence[Any], columns: Columns | None = None) -> Row:
    """A checked row. Without `columns`, the cells are a photo and then its captions.

    Args:
        where: the row's place, for messages.
        cells: texts, or any JSON values.
        columns: which cells hold what.
    """
    columns = columns or Columns(0, range(1, len(cells)))
    split, image_id, row_id = (
        None if i is None or cells[i] == "" else id_key(_whole(cells[i]))
        for i in (columns.split, columns.image_id, columns.row_id)
    )
    if isinstance(split, list):
        raise ValueError(f'{where} has {reprlib.repr(split)} as "split"; name one part')
    own = [cells[i] for i in columns.captions]
    captions = [text for x in _texts_in(where, own) if (text := clean_caption(where, x))]
    ids = (x if type(x) in (int, str) else None for x in (image_id, row_id))
    photo = _photo_name(where, cells[columns.photo or 0])
    return Row(where, photo, captions, part_of(split), next(ids), next(ids), own)


def reference_in(where: str, entry: dict[str, Any]) -> Reference:
    """The photo that an object of a detections file is about."""
    values = list(entry.values())
    columns = find_columns(entry, values, Keys(of_results=True))
    if columns.photo is None:
        raise ValueError(f'{where} needs an "image_id" or a "file_name", to say which photo it is')
    image_id = None if columns.image_id is None else id_key(values[columns.image_id])
    return reference_to(_photo_name(where, values[columns.photo]), image_id)


def reference_to(photo: str, image_id: Any) -> Reference:
    """A photo that is given alone may be given by its id."""
    return Reference(image_id, photo) if type(image_id) in (int, str) else Reference(id_key(photo))


def is_output_key(key: str) -> bool:
    """Whether a key is named for what a system wrote, as "prediction" is."""
    return re.fullmatch(_OUTPUT_COLUMN, _plain(key)) is not None


def part_of(split: Any) -> str | None:
    """Which of "train", "val" and "test" a file's word for a part means, if any."""
    return _PARTS.get(str(split).strip().lower())


def as_text(cell: Any) -> str:
    """A cell as it is shown: pandas and Excel store 12 as 12.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def quoted(names: Sequence[str]) -> str:
    """Keys or headers for a message."""
    shown = (json.dumps(name[:40], ensure_ascii=not name.isprintable()) for name in names[:20])
    return ", ".join(shown) + ", ..." * (len(names) > 20)


def a_few(ids: Sequence[Any], count: int = 10) -> str:
    """The first of some photos or ids, for a message."""
    return ", ".join(map(repr, ids[:count])) + (", ..." if len(ids) > count else "")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().lower()


def _kind(value: Any) -> int | None:
    """`_IS_PHOTO` for a photo's name, None for no value, and else its words, counted up to 4."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str) and value:
        words = sum(not word[0].isdigit() for word in value[:200].split())
        return _IS_PHOTO if is_photo(value.rstrip()) else min(words, 4)
    return None if value is None or value == "" else 0


@functools.lru_cache(maxsize=256)
def _columns(header: tuple[str, ...], sample: tuple[int | None, ...], keys: Keys) -> Columns:
    names = list(map(_plain, header))
    kinds = [*sample, *[None] * (len(names) - len(sample))]

    def called(pattern: str) -> list[int]:
        return [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]

    def chosen(key: str) -> list[int]:
        return [header.index(key)] if key in header else called(re.escape(_plain(key)))

    if keys.caption:
        captions, caption_rivals = chosen(keys.caption), list[int]()
    else:
        captions, caption_rivals = _caption_columns(names, kinds, keys.of_results)
    ids, ranks = called(_ID_COLUMN), list(map(called, _PHOTO_COLUMNS))
    if keys.photo:
        ranks, ids = [chosen(keys.photo)], []
    elif not any(ranks):
        ranks = [[i for i in range(len(names)) if kinds[i] == _IS_PHOTO and i not in captions]]
    elif keys.of_results and ids:  # there "name" may be a class's, and a file name may be null
        given = {i for i, name in enumerate(names) if kinds[i] is not None and name != "name"}
        ranks = [sorted(given.intersection(rank)) for rank in ranks] + [ids]
    files = [[i for i in rank if kinds[i] == _IS_PHOTO] for rank in ranks]
    photos = next(filter(None, files), None) or next(filter(None, ranks), [])[:1]
    photo, split, image_id, row_id = (
        next(iter(found), None)
        for found in (photos, called("split"), [i for i in ids if i not in photos], called("id"))
    )
    return Columns(photo, captions, split, image_id, row_id, photos[1:], caption_rivals)


def _caption_columns(
    names: list[str], kinds: list[int | None], of_results: bool
) -> tuple[list[int], list[int]]:
    """The columns of captions, such as "caption 1" and "caption 2", and their rivals."""
    allowed = [i for i, x in enumerate(names) if not (of_results and re.search(_NO_OUTPUT, x))]
    found: dict[int, str] = {}
    for pattern in _CAPTION_COLUMNS:
        found = found or {i: m[1] for i in allowed if (m := re.fullmatch(pattern, names[i]))}
    if not of_results:
        first = next(iter(found.values()), None)
        return [i for i in found if found[i] == first], [i for i in found if found[i] != first]
    named = [*found, *(i for i in allowed if re.fullmatch(_OUTPUT_COLUMN, names[i]))]
    # Any other sentence may be the system's, with the reference under "caption".
    hinted = [re.search(rf"\b({_OUTPUT}|caption|answer)", name) for name in names]
    rest = (i for i in allowed if i not in named and not re.fullmatch(_PHOTO_COLUMNS[0], names[i]))
    others = [i for i in rest if (kinds[i] or 0) >= (2 if hinted[i] else 4)]
    return named[:1], named[1:] + others


def _check_caption(where: str, header: Sequence[str], columns: Columns, key: str | None) -> None:
    if not columns.captions:
        raise missing_key(where, "caption", key, header)
    if columns.caption_rivals:
        raise _ambiguous(where, "caption", header, [columns.captions[0], *columns.caption_rivals])


def missing_key(where: str, what: str, key: str | None, header: Sequence[str]) -> UnknownColumns:
    """The error for a record that lacks the user's `key`, or a usual one, for `what`."""
    lack = f'no "{key}"' if key else f"no usual key for the {what}"
    return UnknownColumns(f"{where} has {lack}, only {quoted(header)}; {_way_out(what)}")


def _ambiguous(where: str, what: str, header: Sequence[str], found: list[int]) -> UnknownColumns:
    names = quoted([header[i] for i in found])
    return UnknownColumns(f"{where}: the {what} may be any of {names}; {_way_out(what)}")


def _way_out(what: str) -> str:
    return f"choose with --{what}-key, or {what.upper()}_KEY in DATASETS.DECLARE"


def _whole(cell: Any) -> Any:
    """pandas writes the id 12 as "12.0" once its column has a gap."""
    return cell[:-2] if isinstance(cell, str) and re.fullmatch(r"\d+\.0", cell) else cell


def _photo_name(where: str, cell: Any) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):  # as Hugging Face's `datasets` writes an image
        cell = cell.get("path")
    name = as_text(_whole(cell)).strip()
    if not name:
        raise ValueError(f"{where} names no photo; repeat the file name in every row")
    if isinstance(cell, list) or len(name) > _MAX_NAME:
        raise ValueError(f"{where} has {reprlib.repr(cell)} as its photo; give one file name")
    return numbered[1] if "#" in name and (numbered := _NUMBERED_PHOTO.fullmatch(name)) else name


def _texts_in(where: str, value: Any) -> list[Any]:
    """The captions in a text, list, object or chat. Anything else is left to be refused."""
    if isinstance(value, str):
        value = _parsed(where, value)
    if isinstance(value, list):
        if value and all(map(_is_turn, value)):
            return _first_answer(where, value)
        return [text for item in value for text in _texts_in(where, item)]
    if not isinstance(value, dict):
        return [value]
    header, values = list(map(str, value)), list(value.values())
    columns = find_columns(header, values)
    _check_caption(where, header, columns, None)
    flagged = value.get("is_rejected") or value.get("is_precanned")
    return [] if flagged else _texts_in(where, [values[i] for i in columns.captions])


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and (
        {"role", "content"} <= set(item) or {"from", "value"} <= set(item)
    )


def _first_answer(where: str, turns: list[dict[str, Any]]) -> list[Any]:
    """Later answers of a chat are to further questions."""
    for turn in turns:
        if str(turn.get("role", turn.get("from"))).lower() in ("assistant", "gpt", "model"):
            return _texts_in(where, turn.get("content", turn.get("value")))
    return []


def _parsed(where: str, cell: str) -> Any:
    """The value of a cell that holds a list or an object, as JSON, Python or NumPy prints it."""
    text = cell.strip()
    is_list = _PRINTED_LIST.fullmatch(text)
    if not is_list and not _PRINTED_OBJECT.match(text):
        return cell
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        # NumPy prints no commas, so Python's own parser would join a list's captions into one.
        return [ast.literal_eval(x) for x in (_STRING.findall(text) if is_list else [text])]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if is_list:
            return cell
        raise ValueError(f"{where} has {reprlib.repr(text)}, which is broken JSON") from None
