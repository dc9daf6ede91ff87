"""The harness as an MCP client. The SDK is imported only once a run has a server."""
