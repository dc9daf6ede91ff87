"""Puts an unchanged agent through the ways in which providers and models fail."""
