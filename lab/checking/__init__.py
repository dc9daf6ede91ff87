"""Finds bugs in an agent: one engine, under the explorer and the audit."""
