"""Decodes text files as editors, shells and spreadsheets save them."""

import codecs


def decode_text(content: bytes) -> str:
    """The text, without a byte order mark and with `\\n` for every line end."""
    return _decode(content).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    for encoding, high_bytes in (("utf-16-le", content[1:8:2]), ("utf-16-be", content[0:8:2])):
        if high_bytes == bytes(4):
            return content.decode(encoding, errors="replace")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
