"""Test a topic alone, or a whole tree of agents."""
