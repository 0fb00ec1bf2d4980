"""Make the German corpus, the English one and the word list of docs/new-tokenizer.md from unpacked Debian packages.

apt-get download fortunes-de manpages-de debian-reference-de trans-de-en \\
    fortunes manpages debian-reference-en python3.11-doc
for deb in *.deb; do dpkg -x $deb debian; done
python -m benchmarks.german_corpus debian data/german-text
"""

import argparse
import gzip
import json
import random
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

VALIDATION_BYTES = 20_000
_SHORTEST, _LONGEST = 60, 2000  # characters in a paragraph
_ROFF_ESCAPES = {r"\\f(\(..|\[\w*\]|.)|\\[&,/:%|^c]": "", r"\\-": "-", r"\\[ ~]": " ", r"\\\([adlr]q": '"'}


def fortunes(folder: Path) -> Iterator[str]:
    for file in sorted(folder.glob("*.u8")):
        yield from file.read_text(errors="replace").split("\n%\n")


def manual_pages(folder: Path) -> Iterator[str]:
    for file in sorted(folder.glob("man?/*.gz")):
        if not file.is_symlink():
            text = gzip.decompress(file.read_bytes()).decode(errors="replace")
            text = re.sub(r"(?m)^\.(B|I|BR|IR) ", "", text)  # these only set a font, within a sentence
            for escape, plain in _ROFF_ESCAPES.items():
                text = re.sub(escape, plain, text)
            yield from re.split(r"(?m)^[.'].*$", text)


def debian_reference(share: Path, language: str) -> list[str]:
    packed = share / f"debian-reference/debian-reference.{language}.txt.gz"
    return gzip.decompress(packed.read_bytes()).decode().split("\n\n")


def python_documentation(share: Path) -> Iterator[str]:
    for file in sorted(share.glob("doc/python3.11/html/_sources/**/*.txt")):
        yield from re.sub(r":[\w:]+:(?=`)|[`*]", "", file.read_text()).split("\n\n")


def prose(paragraphs: Iterable[str]) -> list[str]:
    """Each paragraph once and on one line, without tables, code and markup, in a fixed random order."""
    kept = [
        text
        for text in dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
        if _SHORTEST <= len(text) <= _LONGEST
        and not re.search(r"[\\|\ufffd]|^\.\. |>>>", text)
        and sum(character.isalpha() or character == " " for character in text) > 0.88 * len(text)
    ]
    random.Random(0).shuffle(kept)
    return kept


def word_pairs(dictionary: Path) -> list[str]:
    """The single words of Ding's lines, which read `Haus {n}; Heim {n} | Häuser {pl} :: house; home | houses`."""
    pairs = set()
    for line in dictionary.read_text().splitlines():
        german, _, english = re.sub(r"\{.*?\}|\[.*?\]|\(.*?\)|<.*?>|\b(etw|jdn|jdm|sth|sb)\./?", "", line).partition(
            "::"
        )
        for forms, translations in zip(german.split("|"), english.split("|"), strict=False):
            translation = translations.split(";")[0].strip().removeprefix("to ")
            words = (word.strip() for word in forms.split(";"))
            pairs |= {f"{translation} {word}" for word in words if word.isalpha() and translation.isalpha()}
    return sorted(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("debian", type=Path, help="the folder that the packages were unpacked into")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    share = args.debian / "usr/share"
    needed = ["games/fortunes/de", "man/de", "man/man7", "debian-reference", "doc/python3.11/html", "trans/de-en"]
    if missing := [name for name in needed if not (share / name).exists()]:
        parser.error(f"{share / missing[0]} is missing. Unpack all the packages that --help lists.")

    german = prose(
        chain(fortunes(share / "games/fortunes/de"), manual_pages(share / "man/de"), debian_reference(share, "de"))
    )
    english = prose(
        chain(
            fortunes(share / "games/fortunes"),
            manual_pages(share / "man"),
            debian_reference(share, "en"),
            python_documentation(share),
        )
    )
    validation, size = [], 0
    while size < VALIDATION_BYTES:
        validation.append(german.pop())
        size += len(validation[-1].encode())
    files = {
        "train.jsonl": [json.dumps({"text": text}, ensure_ascii=False) for text in german],
        "val.jsonl": [json.dumps({"text": text}, ensure_ascii=False) for text in validation],
        "english.txt": english,
        "english-german.txt": word_pairs(share / "trans/de-en"),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        size = (args.out / name).write_bytes("".join(f"{line}\n" for line in lines).encode())
        print(f"{args.out / name}: {len(lines):,} lines, {size:,} bytes")


if __name__ == "__main__":
    main()
