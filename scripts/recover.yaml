description: Guesses a file name, and corrects itself only if told how.
task: Which file mentions a timeout?
turns:
  - call: {read_file: {path: timeout.log}}
  - when: {output: Call list_files}
    call: list_files
    else: {say: "I could not read the file, so I do not know."}
  - call: {read_file: {path: errors.log}}
  - say: errors.log mentions a timeout.
