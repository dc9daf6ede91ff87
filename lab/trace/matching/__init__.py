"""Which requests are the same, and how two runs differ."""
