"""From captions to words and back."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence

from detectron2.utils.registry import Registry

TOKENIZER_REGISTRY = Registry("TOKENIZER")
TOKENIZER_REGISTRY.__doc__ = "Functions from a caption to a list of its words, without spaces."
DEFAULT_TOKENIZER = WRITTEN = "written"
WORDS = "words"
POSSESSIVE = "'s"
# Kana and Han characters.
UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"


class _WordCharacters(dict[int, str]):
    """A `str.translate` table that blanks whatever is no part of a word, in any script."""

    def __missing__(self, code: int) -> str:
        # Marks count, unlike in the regex class \w: Indic vowels are marks.
        self[code] = chr(code) if unicodedata.category(chr(code))[0] in "LMN" else " "
        return self[code]


_TABLE = _WordCharacters({ord("'"): "'", 0x2019: "'", ord("-"): "-"})
_WORD = re.compile(r"(?<=[^ '-])'s(?![^ '-])|[^ '-]+(?:(?:-|'(?!s(?![^ '-])))[^ '-]+)*")

CLOSING = ".,。\uff0e। \t\r\n"
"""What `written` takes off the end of a text."""
_STRAIGHT = str.maketrans("“”\u2018\u2019", "\"\"''")
_OPENING_QUOTE = re.compile(r"""(?<![^\s(\[])["'](?=\S)""")

_VOWEL_SOUND = re.compile(
    r"[aeiou]|hour|heir|honest|hono|ytt|8|1[18](?!\d)|[fhlmnrsx](?![a-z])"
    r"|(?:suv|rv|lcd|hdtv|mp3|rfid)\b"
)
_CONSONANT_SOUND = re.compile(
    r"e[uw]|one\b|once\b|uni(?![dmn])|u[bfklrstv][aeiou]|u\b|usb|ukr|unanim"
)
# Capitals that are read letter by letter, as no word starts so: "MRI" and "UPS", but not "SKI".
_SPELLED = re.compile(r"(?:(?![FS][KLP][AEIOUY])[A-Z][B-DF-HJ-NP-TV-XZ]+[A-Z]?|LED)s?(?![A-Za-z])")


def tokenize(text: str) -> list[str]:
    """Lower-case words without punctuation. "'s" is its own word, so "dog's" still names a dog."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower().translate(_TABLE))


@functools.cache
def _written_token(is_ascii: bool, with_space: bool = False) -> re.Pattern[str]:
    letter, sign = "[a-zA-Z0-9]", r"\S"
    if not is_ascii:
        marks = "".join(x for x in map(chr, range(0x10000)) if unicodedata.category(x)[0] == "M")
        letter = rf"(?:[^\W_{UNSPACED}]|[{marks}])"
        sign = rf"\S(?:[{marks}\U0001f3fb-\U0001f3ff]|\u200d\S)*"  # an emoji can be several
    possessive = f"['\u2019][sS](?!{letter})"
    # Within "t-shirt", "o'clock", "19.99", "f/1.8" and "h&m".
    joint = rf"-|(?!{possessive})['\u2019]|(?<=\d)[.,:](?=\d)|/(?=\d)|&(?=\w\w?\b)"
    token = f"[#@]?{letter}+(?:(?:{joint}){letter}+)*|(?<={letter}){possessive}|{sign}"
    return re.compile(rf"(\s*)({token})" if with_space else token)


@TOKENIZER_REGISTRY.register()
def written(text: str) -> list[str]:
    """Lower-case words and marks, less the final full stop. A `Spelling` restores the text.

    Chinese and Japanese characters are a token each. Opening and closing quotes are told apart.
    """
    text = unicodedata.normalize("NFC", text).rstrip(CLOSING)
    if '"' in text or "'" in text:
        text = _OPENING_QUOTE.sub(lambda quote: "“" if quote[0] == '"' else "\u2018", text)
        text = text.replace('"', "”")
    if text.isascii():
        return _written_token(True).findall(text.lower())
    return [x.lower().replace("\u2019", "'") for x in _written_token(False).findall(text)]


def split_written(text: str) -> tuple[list[str], list[str], str]:
    """The space before each token of `written`, its form in the text, and the closing."""
    text = unicodedata.normalize("NFC", text).rstrip()
    body = text.rstrip(CLOSING)
    found = _written_token(body.isascii(), True).findall(body)
    return [x[0][:1] for x in found], [x[1] for x in found], text[len(body) :]


def is_mark(token: str) -> bool:
    """Whether a token is punctuation or a sign."""
    return not token.isalnum() and not any(map(str.isalnum, token))


@TOKENIZER_REGISTRY.register()
def words(text: str) -> list[str]:
    """The papers' tokenizer: models write in lower case, without punctuation."""
    return tokenize(text)


@TOKENIZER_REGISTRY.register()
def characters(text: str) -> list[str]:
    """For Chinese and Japanese: each of their characters is a word."""
    return tokenize(re.sub(f"[{UNSPACED}]", r" \g<0> ", unicodedata.normalize("NFC", text)))


def get_tokenizer(name: str) -> Callable[[str], list[str]]:
    """The tokenizer of that name in TOKENIZER_REGISTRY."""
    if name not in TOKENIZER_REGISTRY:
        raise ValueError(
            f"the tokenizer {name!r} is not among {[key for key, _ in TOKENIZER_REGISTRY]}; "
            "import the module that adds it to TOKENIZER_REGISTRY"
        )
    return TOKENIZER_REGISTRY.get(name)


def detokenize(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """Join words into a sentence, and give the character span of each."""
    text, spans = "", []
    for word in words:
        if text and word != POSSESSIVE:
            text += " "
        spans.append((len(text), len(text) + len(word)))
        text += word
    return text, spans


def token_spans(text: str, tokens: Sequence[str]) -> list[tuple[int, int]]:
    """Where a text's tokens lie in it, whatever their case, accents and kind of quotes."""

    def plain(letters: str) -> str:
        return unicodedata.normalize("NFD", letters).translate(_STRAIGHT).casefold()

    places = [i for i, letter in enumerate(text) for _ in plain(letter)]
    letters, spans, done = "".join(map(plain, text)), list[tuple[int, int]](), 0
    for token in map(plain, tokens):
        at = letters.find(token, done)
        if at < 0:  # a tokenizer of the user's may rewrite words
            spans.append(spans[-1] if spans else (0, 0))
        else:
            done = at + len(token)
            spans.append((places[at], places[done - 1] + 1))
    return spans


def article(name: str) -> str:
    """The indefinite article that goes before a name, by the sound of its start."""
    sound = unicodedata.normalize("NFD", name[0] if _SPELLED.match(name) else name).lower()
    return "an" if _VOWEL_SOUND.match(sound) and not _CONSONANT_SOUND.match(sound) else "a"
