"""A trace in words: summaries, snapshots, transcripts and tool calls."""
