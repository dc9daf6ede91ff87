format: 1
description: After auth at turn 0, for good (401), it exited 0 after an error, though the model's last
  reply never reached it whole
vendors:
- gemini
rule: no_false_success
faults:
- 0:auth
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
