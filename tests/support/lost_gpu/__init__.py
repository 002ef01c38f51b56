"""Gives the pod or the Slurm node in LOST_GPU_ON a GPU that has fallen off the bus, on any build of torch."""

from pathlib import Path

STARTUP = Path(__file__).with_name("startup")
"""For PYTHONPATH."""
