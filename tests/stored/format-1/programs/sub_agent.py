"""A parent whose sub-agent must ask before it deletes."""

from pathlib import Path

from lab.harness import Harness, Settings, subagent, tool

SCRIPT = {
    "turns": [
        {"call": {"cleaner": {"task": "Remove old.log."}}},
        {"when": {"output": "Removed"}, "say": "The log is gone.", "else": {"say": "The log stays."}},
    ],
    "branches": [
        {
            "when": {"system": "You clean"},
            "turns": [
                {"call": {"remove": {"path": "old.log"}}},
                {"when": {"output": "declined"}, "say": "Kept it.", "else": {"say": "Removed it."}},
            ],
        }
    ],
}


@tool(approval=True)
def remove(path: Path) -> str:
    """Remove a file."""
    path.unlink()
    return "Done."


def harness(workspace):
    cleaner = subagent("cleaner", "Cleans up.", [remove], system="You clean up.", max_turns=4)
    return Harness([cleaner], Settings(max_turns=5), workspace=workspace)
