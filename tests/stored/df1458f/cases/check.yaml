format: 1
description: 'After auth at turn 0, for good (401), the check failed: exit 1'
rule: check
faults:
- 0:auth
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
