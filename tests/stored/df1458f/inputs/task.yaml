task: Export the orders.
tools:
  count: {effect: read, result: {orders: 2}, faults: [error]}
  export: {effect: read, task: true, result: Exported.}
turns:
  - call: count
  - call: [count, export]
  - say: Two orders are exported.
