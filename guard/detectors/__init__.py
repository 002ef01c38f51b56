"""Judges the series of a run's steps. Torch-free and deterministic, so ranks and `guard replay` agree."""

from guard.detectors.gradient import GradientBaseline
from guard.detectors.monitor import SeriesMonitor
from guard.detectors.signals import Alarm, Sample

__all__ = ["Alarm", "GradientBaseline", "Sample", "SeriesMonitor"]
