format: 1
explore:
  'no_false_success: swallows an error':
  - guard/0:auth
  'no_false_success: takes a spoiled reply for the end':
  - guard/0:empty
shown_by:
  'no_false_success: swallows an error':
  - embeddings:auth
  - guard:auth
  - work:auth
  'no_false_success: takes a spoiled reply for the end':
  - guard:empty
  - work:empty
