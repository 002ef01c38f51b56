"""What a user can configure, and how it is read."""

from guard.config.schema import GuardConfig, Precision, PruningConfig
from guard.config.sources import ConfigSource, load_config, merge_keys, read_keys

__all__ = [
    "ConfigSource",
    "GuardConfig",
    "Precision",
    "PruningConfig",
    "load_config",
    "merge_keys",
    "read_keys",
]
