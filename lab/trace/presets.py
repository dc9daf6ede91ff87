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
# Each of these stands for several rules.
BUNDLES = {
    "coding-agents": (
        FOLDERS,
        *PATTERNS,
        f"(?<=_){_UUID}",
        "$.prompt_cache_key",
        "$.client_metadata",
        r"Chunk ID: \w+",
        r"Wall time:? [\d.]+ seconds",
    ),
}
