"""Reading text that an editor or a spreadsheet has saved."""

import io
import json

from bs4 import UnicodeDammit


def decoded(data: bytes) -> str:
    """Read any Unicode encoding, or what Windows calls ANSI. Each line then ends in "\\n"."""
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    return io.StringIO(text.unicode_markup, newline=None).read()
