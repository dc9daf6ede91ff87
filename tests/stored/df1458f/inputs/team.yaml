branches:
  - {name: guard, when: {system: guard}, order: arrival, turns: [{say: Safe.}]}
  - {name: work, when: {system: worker}, turns: [{say: It is fine.}]}
turns:
  - say: Both orders are fine.
