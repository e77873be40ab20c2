"""What is decided, durably: the agent loop, delegation and requests to people."""
