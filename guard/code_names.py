"""What a function's code refers to, read without running it."""

from types import CodeType, FunctionType


def names_in(function: FunctionType) -> list[str]:
    """Its globals and attributes, with those of the functions and comprehensions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return list(dict.fromkeys(name for code in codes for name in code.co_names))
