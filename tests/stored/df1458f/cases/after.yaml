format: 1
description: After truncate at turn 1 (cut off by the token limit), it ran refund {"order":"A100","dollars":42},
  though that call never came whole
rule: no_broken_call
faults:
- '1:{truncate: {after: 28}}'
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
