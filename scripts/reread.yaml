description: As plan, but reads the same file twice.
task: Which file mentions a timeout?
turns:
  - call: list_files
  - call: {read_file: {path: errors.log}}
    repeat: 2
  - say: "errors.log mentions a timeout: worker 7 timed out after 30000 ms."
