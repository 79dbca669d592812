"""Reads a text as people save it: UTF-8, or UTF-16 or UTF-32 with a byte order mark, and with any line ends."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tenon.errors import TenonError

PIECE_BYTES = 1 << 16

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path) -> str:
    return "".join(file_pieces(path))


def file_pieces(path: Path) -> Iterator[str]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield from pieces(file, str(path))
    except OSError as error:
        raise TenonError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None


def pieces(stream: BinaryIO, name: str) -> Iterator[str]:
    """The text, a little at a time, without its mark and with "\\n" for every line end."""
    data = stream.read(len(codecs.BOM_UTF32) + PIECE_BYTES)
    mark, encoding = next((pair for pair in MARKS if data.startswith(pair[0])), (b"", "utf-8"))
    data = data.removeprefix(mark)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        try:
            text = line_ends.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeDecodeError as error:  # an older encoding cannot be told from the bytes, so we do not guess
            line += line_ends.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            raise _not_text(name, encoding, line, f"the byte 0x{error.object[error.start]:02X}") from None
        if "\0" in text:  # a binary file, or UTF-16 without its mark
            raise _not_text(name, encoding, line + text.count("\n", 0, text.index("\0")), "a zero byte")
        yield text
        if not data:
            return
        line += text.count("\n")
        data = stream.read(PIECE_BYTES)


def _not_text(name: str, encoding: str, line: int, found: str) -> TenonError:
    return TenonError(f"{name} is not {encoding.upper()} text: line {line} has {found}. Save it as plain UTF-8 text.")
