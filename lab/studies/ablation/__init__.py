"""Measures what one harness component is worth, by paired trials."""
