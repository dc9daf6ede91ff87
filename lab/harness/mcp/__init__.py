"""The harness as an MCP client. Only `connection` imports the SDK, and only when it is used."""
