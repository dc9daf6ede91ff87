"""The named rules for `--ignore`: what is known to differ from one run to the next."""

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"

# Snapshots apply these three unasked, so they can never change.
IN_SNAPSHOTS = ("timestamps", "uuids", "temp-paths")
PATTERNS = {
    "timestamps": r"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
    r"|\b\d\d:\d\d:\d\d(?:\.\d+)?",
    "uuids": rf"(?i)\b{_UUID}",
    # Only the folder that is made afresh is ignored, not the name of a file inside it.
    "temp-paths": r"(?:/private)?(?:/var/folders/[^/\s]+/[^/\s]+/T|(?:/var)?/tmp)/"
    r"(?:pytest-of-[^/\s]+/pytest-\d+/(?:popen-gw\d+/)?)?[\w.+-]*[\w+-]",
    "long-dates": rf"\b{_WEEKDAY}(?:{_MONTH} \d\d?,?|\d\d? {_MONTH}) \d{{4}}\b",
}
# The working folder and HOME. A trace stores its own, since no pattern can know them.
FOLDERS = "work-folders"

# The rules of an agent are tied to its own labels, so that a date, an id or a temporary path in a
# task or in a file still counts.
_CODEX = (
    "$.prompt_cache_key",  # OpenCode sends one too
    "$.client_metadata",
    "$.input[*].internal_chat_message_metadata_passthrough.turn_id",
    "$.input[*].internal_chat_message_metadata_passthrough.create_time",
    rf"\A[a-z]{{2,6}}_{_UUID}\Z",  # the id of an item
    r"(?<=<current_date>)[\d-]{10}(?=</current_date>)",
    r"(?<=<timezone>)[\w/+-]+(?=</timezone>)",
    # The list is sorted by name, and has TMPDIR if that is set. Its folders are also sent apart.
    r"(?<=The writable root)(?: is|s are) `[^`\n]+`(?:, `[^`\n]+`)*",
    r"\AChunk ID: [0-9a-f]+",
    r"(?m)^Wall time:? [\d.]+ seconds$",
    r'"chunk_id": ?"[0-9a-f]+",\s*"wall_time_seconds": ?[\d.e-]+',
)
_OPENCODE = (
    r"(?<=  Today's date: )\w{3} \w{3} \d\d \d{4}(?=\n)",
    r"(?<=Use `)[^`\n]+(?=/opencode` for temporary)",
    r"(?<=/opencode/tool-output/tool_)\w+",  # the file that holds a long result
    r'(?<=<task id="ses_)\w+',
)
_GEMINI_CLI = (
    r"(?<=Today's date is )[^\n(]{1,60}(?= \(formatted)",  # in the user's language
    r"(?<=/\.gemini/tmp/)[a-z0-9-]+",  # made from the name of the working folder
    r"(?<=<location>).*(?=/@google/gemini-cli/)",  # where it is installed
    r"(?<=_)\d{13}(?=_\d+\Z)",  # the time, in the id that it gives to a call
    rf"(?<=/tool-outputs/session-){_UUID}/\w+",  # the file that holds a long result
    r"(?m)^Process Group PGID: \d+",
)
_MINI_SWE_AGENT = (r"(?<=<system_information>\n)(?:Linux|Darwin) .*",)  # the kernel
# Each of these stands for several rules.
BUNDLES = {"coding-agents": (FOLDERS, *_CODEX, *_OPENCODE, *_GEMINI_CLI, *_MINI_SWE_AGENT)}
