agent:
  command: python agent.py
  workspace: .
  input: [Refund A100.]
  check: test -e agent.py
  gives_up: I give up
  effects: {refund: write}
  never_send: ["card-\\d+"]
  max_turns: 8
turns:
  - call: {refund: {order: A100}}
  - say: It is refunded.
