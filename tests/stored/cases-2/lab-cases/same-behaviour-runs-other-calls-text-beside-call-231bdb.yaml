format: 2
description: After text_beside_call at turn 0 (some text before the calls), refund did not run as it did
  in the reference run
rule: same_behaviour
cause: other_calls
subject: text_beside_call
schedules:
- - 0:text_beside_call
- - all:text_beside_call
known:
- rule: no_effect_twice
  cause: resent_write
  subject: refund
- rule: no_false_success
  cause: swallowed_error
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
