format: 1
audit:
  auth: []
  cut_answer: []
