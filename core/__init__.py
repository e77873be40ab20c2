"""The rules, pure: definitions, authority, handover, budgets, transcripts and events."""

from .budget import Budget
from .definitions import (
    Agent,
    Approver,
    Definitions,
    Knowledge,
    Link,
    McpServer,
    McpTool,
    Model,
    Rule,
    Service,
    Step,
    ToolUse,
    Topic,
)
from .errors import DefinitionError, RetinueError, ToolError
from .schemas import Value
from .tools import Context, Tool, tool

__all__ = [
    "Agent",
    "Approver",
    "Budget",
    "Context",
    "DefinitionError",
    "Definitions",
    "Knowledge",
    "Link",
    "McpServer",
    "McpTool",
    "Model",
    "RetinueError",
    "Rule",
    "Service",
    "Step",
    "Tool",
    "ToolError",
    "ToolUse",
    "Topic",
    "Value",
    "tool",
]
