"""What is decided, durably: the agent loop, delegation and requests to people."""

from .calling import call_agent, current_caller

__all__ = ["call_agent", "current_caller"]
