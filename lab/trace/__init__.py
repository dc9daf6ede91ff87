"""The JSONL record of a run: its format, and how it is written, read and compared."""
