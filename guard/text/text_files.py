"""Decodes text files as editors, shells and spreadsheets save them."""

import json
import re

_PREAMBLE = re.compile(r"(?:[ \t]*(?:(?://|#|```).*)?\n)*+")


def decode_text(content: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252 as text, without a byte order mark and with `\\n` for every line end."""
    from bs4.dammit import UnicodeDammit  # slow to import, and most runs read no such file

    if not content.strip(b"\xef\xbb\xbf\xfe\xff"):  # the library warns of a file with no text
        return ""
    # Tried in this order. A statistical detector takes short or coloured UTF-8 for other things.
    encodings = [json.detect_encoding(content), "cp1252", "latin-1"]
    text = UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def without_preamble(text: str) -> str:
    """The text with its opening comments and a Markdown fence blanked, so that line numbers still hold."""
    preamble = match[0] if (match := _PREAMBLE.match(text)) else ""
    body = text[len(preamble) :]
    return "\n" * preamble.count("\n") + (body.rstrip().removesuffix("```") if "```" in preamble else body)
