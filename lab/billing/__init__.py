"""Tokens, prices and the simulated prompt cache."""
