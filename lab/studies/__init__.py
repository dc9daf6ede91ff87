"""Measurements of harnesses: the tables of `lab tables`, and ablations."""
