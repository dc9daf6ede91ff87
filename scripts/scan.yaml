description: Starts a slow tool, which gives time to cancel.
task: Scan the archive for timeouts.
turns:
  - call: scan_archive
  - when: {output: {regex: "(?i)cancelled"}}
    say: The scan was cancelled, so I have no result.
    else: {say: The scan is done.}
