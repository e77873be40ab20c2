"""Test a topic alone, or a whole tree of agents."""

from .harness import Harness, harness
from .model import Prompt, Raw, ScriptedModel, call

__all__ = ["Harness", "Prompt", "Raw", "ScriptedModel", "call", "harness"]
