"""Decodes text files as editors, shells and spreadsheets save them."""

import codecs
import re

_PREAMBLE = re.compile(r"(?:[ \t]*(?:(?://|#|```).*)?\n)*+")
_LOOSE_JSON = re.compile(
    r"""
      (?P<string> "(?:[^"\\\n]|\\.)*+"? )
    | (?<![\w.]) (?P<word> [-+]?(?:nan|inf(?:inity)?) ) \b
    | //.*
    | , (?= (?:\s|//.*)*+ [\]}] )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def decode_text(content: bytes) -> str:
    """The text, without a byte order mark and with `\\n` for every line end."""
    return _decode(content).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def without_wrapping(text: str) -> str:
    """The text with its opening comments and a Markdown fence blanked, so that line numbers still hold."""
    preamble = match[0] if (match := _PREAMBLE.match(text)) else ""
    body = text[len(preamble) :]
    return "\n" * preamble.count("\n") + (body.rstrip().removesuffix("```") if "```" in preamble else body)


def mend_json(text: str) -> str:
    """Drop comments and trailing commas, and quote a bare `nan` or `inf`. Strings are left as they are."""
    return _LOOSE_JSON.sub(
        lambda match: match["string"] or (f'"{match["word"]}"' if match["word"] else ""), text
    )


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
