"""Experiments. Every row is measured, over HTTP, on the real loop and the real server."""
