"""Makes users' text, and values read from a run's files, safe to show."""

import re
import time

# Control characters but for tab and line feed, those that reorder or break a line, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_YEAR_10000 = 253_402_300_800


def printable(text: str) -> str:
    """The text with all that could steer a terminal written as an escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """The same, for a name that must not start a line of its own."""
    return printable(text).replace("\n", "\\n")


def without_password(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def is_date(unix_time: float) -> bool:
    """False for what a wrong unit or a damaged file leaves, such as 1e18, NaN, 0 or a negative time."""
    return 0 < unix_time < _YEAR_10000


def date_and_time(unix_time: float, *, utc: bool = False) -> str:
    if not is_date(unix_time):
        return "at an unknown time"
    if utc:
        return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
