format: 1
description: After truncate at turn 2 (cut off by the token limit), it exited 0 after a spoiled reply,
  though the model's last reply never reached it whole
rule: no_false_success
faults:
- 2:truncate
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
