description: Lists the files for ever.
task: Which file mentions a timeout?
turns:
  - call: list_files
    repeat: forever
