format: 1
description: 'After lost_reply at call 0 of refund (closes the connection after the effect), refund ran
  2 times, and 1 in a clean run: it sends a write again'
rule: no_effect_twice
faults:
- refund#0:lost_reply
script:
  description: Looks up two orders, refunds one and says so.
  strict: true
  tools:
    lookup_order:
      effect: read
      parameters:
        type: object
        properties:
          order:
            type: string
        required:
        - order
      result: Order ${order} cost $42.
    refund:
      result: Refunded.
  turns:
  - call:
    - lookup_order:
        order: A100
    - lookup_order:
        order: B200
  - call:
      refund:
        order: A100
        dollars: 42
  - when:
      output: Refunded
    say: I have refunded $42 for order A100.
