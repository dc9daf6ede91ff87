description: Uses every key of a study.
script: reviewed.yaml
trials: 1
seed: 3
chaos: 0.1
max_turns: 6
budget: 0.5
timeout: 60
tasks:
  - name: found
    task: Which worker timed out?
    workspace: start
    checks: ["sh ${study}/has.sh worker"]
    flaky: {read_file: 0.6}
    context_limit: 2000
  - name: missed
    task: Which file mentions a timeout?
    script: plan
    files: {errors.log: nothing}
    checks: ["true"]
    grader: ["sh ${study}/has.sh worker"]
arms:
  - {name: bare}
  - {name: retry, components: [retry_policy]}
  - name: all
    tasks: [found]
    components: [retry_policy, progress_handoff, context_reset, evaluator, fail_closed_acceptance]
  - name: program
    tasks: [found]
    components: [evaluator]
    model: small
    command: [sh, "${study}/program.sh", "${task}"]
    grader: ["true"]
  - {name: remote, tasks: [found], upstream: "@UPSTREAM@", model: lab}
pairs:
  - [bare, retry]
