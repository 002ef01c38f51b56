"""Runs a fixed computation on GPUs, and prints a line of JSON as it begins and ends on each.

Usage: python -m guard_agents.diagnosis.gpu_check INDEX ...

It needs a process of its own, since most errors of CUDA break a process's context for good.
`guard.system.gpu_testing` starts it, and judges what it prints.
"""

import json
import sys

import torch

_ROWS = 1024
_TERMS = 256
"""With factors of -1, 0 and 1, every partial sum is exact in half precision, in any order."""
_ROUNDS = 8
_MEMORY_WORDS = 2**24


def wrong_result_on(device: torch.device) -> str | None:
    """Return which of the computations gave a wrong result, if any did. CUDA's errors propagate."""
    generator = torch.Generator().manual_seed(0)
    left = torch.randint(-1, 2, (_ROWS, _TERMS), generator=generator).float()
    right = torch.randint(-1, 2, (_TERMS, _ROWS), generator=generator).float()
    expected = left @ right
    for dtype in (torch.float32, torch.float16):
        for _ in range(_ROUNDS):
            product = left.to(device, dtype) @ right.to(device, dtype)
            if not torch.equal(product.cpu().float(), expected):
                return f"a matrix product in {dtype}"
    words = torch.randint(-(2**31), 2**31 - 1, (_MEMORY_WORDS,), generator=generator, dtype=torch.int32)
    if not torch.equal(words.to(device).bitwise_not().cpu(), words.bitwise_not()):
        return "a pass over its memory"
    return None


def _check(index: int) -> dict[str, object]:
    try:
        torch.cuda.init()
        if index >= torch.cuda.device_count():
            return {"is_missing": True}
        return {"wrong": wrong_result_on(torch.device("cuda", index))}
    except Exception as error:
        return {"error": str(error)}


def main() -> None:
    for index in map(int, sys.argv[1:]):
        print(json.dumps({"begins": index}), flush=True)
        print(json.dumps({"ends": index, **_check(index)}), flush=True)


if __name__ == "__main__":
    main()
