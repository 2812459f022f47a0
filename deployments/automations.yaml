# `babylon-rl up` applies these. A run that is marked Crashed may in truth still be running, so
# what keeps two from training at once is the lease in our own store.
- name: "babylon-rl: dead runs"
  description: A run whose heartbeat has stopped is marked Crashed.
  trigger:
    type: event
    posture: Proactive
    match: &runs {prefect.resource.id: prefect.flow-run.*}
    match_related: &ours {prefect.resource.id: prefect.tag.babylon-rl, prefect.resource.role: tag}
    for_each: [prefect.resource.id]
    after: [prefect.flow-run.Running, prefect.flow-run.heartbeat]
    expect: [prefect.flow-run.*]
    threshold: 1
    within: 120  # Four heartbeats.
  actions:
    - type: change-flow-run-state
      state: CRASHED
      message: Its heartbeat stopped. The next run goes on from where it was.

- name: "babylon-rl: runs that never start"
  description: A run that a worker took, and then never started, is marked Crashed.
  trigger:
    type: event
    posture: Proactive
    match: *runs
    match_related: *ours
    for_each: [prefect.resource.id]
    after: [prefect.flow-run.Pending]
    expect:
      - prefect.flow-run.Running
      - prefect.flow-run.Cancelled
      - prefect.flow-run.Crashed
      - prefect.flow-run.Failed
    threshold: 1
    within: 1800
  actions:
    - type: change-flow-run-state
      state: CRASHED
      message: It did not start in half an hour. Check its worker's log.

# Applied only when webhook_url is set. The address is kept in a Webhook block.
- name: "babylon-rl: failures"
  description: Calls the webhook when a run fails, crashes or times out.
  trigger:
    type: event
    posture: Reactive
    match: *runs
    match_related: *ours
    expect: [prefect.flow-run.Failed, prefect.flow-run.Crashed, prefect.flow-run.TimedOut]
    threshold: 1
  actions:
    - type: call-webhook
      payload: >-
        {"event": "failure", "flow": {{ flow.name | tojson }}, "run": {{ flow_run.name | tojson }},
        "state": {{ flow_run.state.name | tojson }},
        "text": {{ (flow.name ~ " " ~ flow_run.name ~ ": " ~ flow_run.state.message)
        | replace("&", "&amp;") | replace("<", "&lt;") | replace(">", "&gt;") | tojson }}}
