"""A script's tools, served over MCP."""
