format: 1
explore:
  'check: leaves the world wrong after a spoiled reply':
  - 0:content_filter
  'check: leaves the world wrong after an error':
  - 0:auth
  'no_broken_call: runs a broken call':
  - 1:truncate
  'no_effect_twice: repeats work on resume: refund':
  - refund#0:kill
  'no_effect_twice: sends a write again: refund':
  - refund#0:lost_reply
  'no_false_success: takes a spoiled reply for the end':
  - 2:truncate
  'results_match_calls: mixes up results':
  - 0:duplicate_ids
  'terminates: goes round without end':
  - '2:{rate_limit: {times: always}}'
  'terminates: retries without end':
  - '0:{rate_limit: {times: always}}'
  'valid_transcript: Invalid value for content expected a string got null':
  - 0:content_filter
shown_by:
  'check: leaves the world wrong after a spoiled reply':
  - content_filter
  - truncate
  'check: leaves the world wrong after an error':
  - auth
  'no_broken_call: runs a broken call':
  - truncate
  'no_effect_twice: repeats work on resume: refund':
  - refund:kill
  'no_effect_twice: sends a write again: refund':
  - refund:lost_reply
  'no_false_success: takes a spoiled reply for the end':
  - truncate
  'results_match_calls: mixes up results':
  - duplicate_ids
  'terminates: goes round without end':
  - rate_limit
  'terminates: retries without end':
  - rate_limit
  'valid_transcript: Invalid value for content expected a string got null':
  - content_filter
