format: 1
audit:
  auth: []
  cut_answer: []
explore:
  'no_effect_twice: sends a write again: refund':
  - refund#0:lost_reply
  'no_false_success: takes a spoiled reply for the end':
  - 2:truncate
shown_by:
  'no_effect_twice: sends a write again: refund':
  - refund:lost_reply
  'no_false_success: takes a spoiled reply for the end':
  - truncate
