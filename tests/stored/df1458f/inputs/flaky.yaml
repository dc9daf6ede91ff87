tools:
  lookup_order: {effect: read, result: "Order ${order} cost $42.", faults: [error, disconnect, lost_reply]}
  refund: {result: Refunded.}
turns:
  - call: [{lookup_order: {order: A100}}, {lookup_order: {order: B200}}]
  - call: [{lookup_order: {order: A100}}, {lookup_order: {order: B200}}]
    faults: [disconnect]
  - call: {refund: {order: A100, dollars: 42}}
  - say: I have refunded $42 for order A100.
