"""The checks that a run must pass, and the files that they rely on."""
