format: 1
description: 'After SIGKILL just after call 0 of refund, and a resume, refund ran 2 times, and 1 in a
  clean run: it repeats work on resume'
rule: no_effect_twice
faults:
- refund#0:kill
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
