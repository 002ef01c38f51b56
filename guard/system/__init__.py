"""What the guard needs of the host: paths, time limits, local sockets and the GPUs' health."""
