description: Lists the files, reads one, and answers.
task: Which file mentions a timeout?
turns:
  - call: list_files
  - call: {read_file: {path: errors.log}}
  - say: "errors.log mentions a timeout: worker 7 timed out after 30000 ms."
