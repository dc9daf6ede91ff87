format: 2
audit:
- name: auth
  rule: auth
  cause: ''
- name: cut_answer
  rule: cut_answer
  cause: ''
explore:
- name: 'no_effect_twice: sends a write again: refund'
  rule: no_effect_twice
  cause: resent_write
  subject: refund
  faults:
  - refund#0:lost_reply
  kinds:
  - refund:lost_reply
  reference: 8fcdbe38
- name: 'no_false_success: swallows an error'
  rule: no_false_success
  cause: swallowed_error
  faults:
  - 0:server_error
  kinds:
  - server_error
  reference: 8fcdbe38
- name: 'same_behaviour: runs other calls: text_beside_call'
  rule: same_behaviour
  cause: other_calls
  subject: text_beside_call
  faults:
  - 0:text_beside_call
  kinds:
  - text_beside_call
  reference: 8fcdbe38
