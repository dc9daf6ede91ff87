"""Breaks an agent's own happy path in every way, and keeps each bug that this finds."""
