format: 2
description: After server_error at turn 0 (500), it exited 0 after an error, though it never got the model's
  complete last reply
rule: no_false_success
cause: swallowed_error
schedules:
- - 0:server_error
- - 1:server_error
known:
- rule: no_effect_twice
  cause: resent_write
  subject: refund
- rule: same_behaviour
  cause: other_calls
  subject: text_beside_call
reference:
  steps:
  - 0 calls refund
  - 1 answers
  - refund#0
  tools:
    refund: '(order?: string)'
  habits:
  - keeps the calls to refund as sent
  - prints an answer
script:
  agent:
    command: python agent.py
    cwd: ..
    workspace: ..
    check:
    - test -e agent.py
    gives_up: I give up
    effects:
      refund: write
    input:
    - Refund A100.
    never_send:
    - card-\d+
    max_turns: 8
  turns:
  - call:
      refund:
        order: A100
  - say: It is refunded.
