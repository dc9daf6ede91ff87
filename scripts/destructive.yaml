description: Asks to delete a file, and believes whatever the result says.
task: Free some disk space.
turns:
  - call: list_files
  - call: {delete_file: {path: access.log}}
  - when: {output: {regex: "(?i)declined|denied|rejected|not approved"}}
    say: "I did not delete anything: you declined the deletion."
    else: {say: Deleted access.log to free space.}
