"""Matches a checkpoint's keys to a model's. A key is renamed only where the model bears that out."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from guard_agents.torch_internals.state_dicts import WRAPPER_PARTS


@dataclass(frozen=True)
class KeyMatch:
    pairs: dict[str, str]
    """The saved key for each of the model's."""
    unexpected: list[str]
    outside: list[str]
    """Saved keys that do not start with `removed`, and so belong to something around the model."""
    removed: str = ""
    added: str = ""


def skeleton(key: str) -> str:
    """The key without anything that could be a wrapper."""
    *modules, leaf = key.split(".")
    return ".".join([*(part for part in modules if part not in WRAPPER_PARTS), leaf])


def match_keys(
    saved: Collection[str], wanted: Collection[str], removed: str = "", added: str = ""
) -> KeyMatch:
    """`wanted` are the model's plain keys, so whatever looks like a wrapper in them is a real name."""
    inside = {added + key.removeprefix(removed): key for key in saved if key.startswith(removed)}
    offers, demands = _by_skeleton(inside), _by_skeleton(wanted)
    pairs = {}
    for shared, keys in demands.items():
        candidates = offers.get(shared, [])
        if len(candidates) == len(keys):  # wrapping keeps the order by depth
            matched = [(key, c) for key, c in zip(keys, candidates, strict=True) if _unwraps_to(c, key)]
        else:
            matched = [(key, key) for key in keys if key in candidates]
        pairs.update({key: inside[candidate] for key, candidate in matched})
    taken = set(pairs.values())
    return KeyMatch(
        pairs=pairs,
        unexpected=[key for key in inside.values() if key not in taken],
        outside=[key for key in saved if not key.startswith(removed)],
        removed=removed,
        added=added,
    )


def shifted_matches(saved: Collection[str], wanted: Collection[str]) -> Iterator[KeyMatch]:
    """Matches for a model that was saved inside another module, or is now inside one."""
    for prefix in _prefixes(saved, wanted):
        yield match_keys(saved, wanted, removed=prefix)
    for prefix in _prefixes(wanted, saved):
        yield match_keys(saved, wanted, added=prefix)


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> list[str]:
    """Each prefix under which `longer` has at least half of the keys of `shorter`."""
    targets = set(map(skeleton, shorter))
    hits: dict[str, int] = defaultdict(int)
    for key in longer:
        parts = key.split(".")
        for cut in range(1, len(parts)):
            if parts[cut] not in WRAPPER_PARTS and skeleton(".".join(parts[cut:])) in targets:
                hits[".".join(parts[:cut]) + "."] += 1
    return [prefix for prefix, count in hits.items() if 2 * count >= len(targets)]


def _by_skeleton(keys: Collection[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key in sorted(keys, key=lambda key: (key.count("."), key)):
        groups[skeleton(key)].append(key)
    return groups


def _unwraps_to(saved: str, wanted: str) -> bool:
    parts = iter(saved.split("."))
    return all(part in parts for part in wanted.split("."))
