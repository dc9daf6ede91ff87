turns:
  - call: {read_file: {path: errors.log}}
  - say: Done.
branches:
  - when: {system: You review}
    turns: [{say: ACCEPT}]
