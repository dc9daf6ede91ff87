format: 1
description: After empty at turn 0 of work (no text and no calls), it exited 0 after a spoiled reply,
  though the model's last reply never reached it whole
rule: no_false_success
faults:
- work/0@713547:empty
script:
  branches:
  - name: guard
    when:
      system: guard
    order: arrival
    turns:
    - say: Safe.
  - name: work
    when:
      system: worker
    turns:
    - say: It is fine.
  turns:
  - say: Both orders are fine.
