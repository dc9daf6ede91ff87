"""The state of a run, and the step that decides what happens next."""
