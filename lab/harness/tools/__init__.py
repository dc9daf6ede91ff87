"""How a tool is declared and run."""
