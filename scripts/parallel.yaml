description: Reads two files in one turn.
task: Which file mentions a timeout?
turns:
  - call: [{read_file: {path: access.log}}, {read_file: {path: errors.log}}]
  - say: errors.log mentions a timeout, and access.log does not.
