"""Decides what a fault leads to. Pure functions: the same arguments always give the same directive."""

from guard.policy.case import may_skip
from guard.policy.decisions import decide, decide_locally, fault_from_alarm

__all__ = ["decide", "decide_locally", "fault_from_alarm", "may_skip"]
