"""What touches the world: models, tools, knowledge, MCP, storage."""
