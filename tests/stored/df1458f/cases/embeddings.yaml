format: 1
description: After rate_limit at call 0 of embeddings (429), it exited 0 after an error, though the model's
  last reply never reached it whole
rule: no_false_success
faults:
- embeddings#0:rate_limit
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
