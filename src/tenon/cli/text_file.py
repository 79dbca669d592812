"""Reads a text as people save it: UTF-8, or UTF-16 or UTF-32 with a byte order mark, and with any line ends."""

import codecs
from pathlib import Path

from tenon.errors import TenonError

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        return decode(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise TenonError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None


def decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in MARKS if data.startswith(mark)), "utf-8")
    text = data.decode(encoding)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
