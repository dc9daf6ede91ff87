description: Uses every key of a script.
task: Look at order 41.
latency: {first_token: 0.001, per_token: 0.0001}
context_window: 400
prices: [1.5, 0.25, 6]
cache: {min_tokens: 16}
branches:
  - when: {system: You write titles, not: {offers: read_file}}
    turns:
      - say: {title: Orders, tags: [no, on, 010, 2026-01-01, 7, true, null]}
turns:
  - when:
      user: {regex: 'order (?P<number>\d+)'}
      system: assistant
      model: gpt
      offers: {regex: ^read_}
    say: Reading ${number}, and not ${other}.
    call: {read_file: {path: "${number}.txt"}}
    else: {say: Which order?}
    usage: {input: 300, output: 20}
  - call: [list_files, {read_file: '{"path": "raw.txt"}'}]
    repeat: 2
    faults:
      - server_error
      - rate_limit: {retry_after: 0.25, times: 2}
      - status: {code: 418, body: {error: {message: teapot}}}
  - when: {output: 404}
    say: It is missing.
    else: {call: list_files}
    faults: {truncate: {after: 5, times: always}}
  - say: Nothing more.
    repeat: forever
