turns:
  - say: Reading.
    call: [list_files, {read_file: {path: notes.txt}}]
  - say: errors.log does.
