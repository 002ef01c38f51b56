"""Watches the liveness of every rank, decides what faults lead to, and journals it all."""

import guard.wire  # noqa: F401  (it sets gRPC's environment, which must come before gRPC starts)
