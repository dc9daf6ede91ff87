"""`make bench`. Speed is measured here and in no test."""
