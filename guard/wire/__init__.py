"""How agents, launchers and operators talk to the coordinator."""

import os

# gRPC reads these once, when it starts. Its fork handlers would stop and restart its threads around every
# DataLoader worker, which never uses our channels, and would log each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
