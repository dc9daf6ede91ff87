"""What a trace holds, and how it is written, masked and read."""
