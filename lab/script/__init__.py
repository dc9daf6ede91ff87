"""Scripts: what the model does on each turn, as a pure function of the conversation."""
