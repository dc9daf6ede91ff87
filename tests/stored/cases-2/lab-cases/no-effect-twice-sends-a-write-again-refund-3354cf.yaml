format: 2
description: 'After lost_reply at call 0 of refund (closes the connection after the effect), refund ran
  2 times, and 1 in the reference run: it sends a write again'
rule: no_effect_twice
cause: resent_write
subject: refund
schedules:
- - refund#0:lost_reply
known:
- rule: no_false_success
  cause: swallowed_error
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
