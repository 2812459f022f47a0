# `babylon-rl up` applies this for the profile that you pick. As it stands it is for `cpu`, and
# `prefect deploy --all` applies it, once the pools in deployments/pools exist.
name: babylon-rl
# Workers have the package installed. With no step at all, a container would copy its whole folder.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: .}

definitions:
  env: &env
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"  # deployments/automations.yaml counts on it.
  on_cpu: &on_cpu
    tags: [babylon-rl]
    work_pool: {name: babylon-cpu, job_variables: {env: *env}}
  train: &train
    entrypoint: babylon_rl.flows.train.train
    tags: [babylon-rl]
    work_pool: {name: babylon-gpu, job_variables: {env: *env, gpus: 1}}

deployments:
  - <<: *on_cpu
    name: default
    entrypoint: babylon_rl.flows.schedule.hourly
    parameters: {profile: cpu}
    schedules:
      - {cron: "6 * * * *", timezone: UTC, slug: hourly}  # Windows close at five past.
    # After an outage the missed hours are dropped: one run does all that is outstanding.
    concurrency_limit: &one_at_a_time {limit: 1, collision_strategy: CANCEL_NEW}

  - <<: *on_cpu
    name: default
    entrypoint: babylon_rl.flows.release.watch
    schedules:
      - {cron: "0,15,30,45 * * * *", timezone: UTC, slug: watch}
    concurrency_limit: *one_at_a_time

  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.schedule.ingest}
  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.schedule.backfill}
  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.evaluate.benchmark}
  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.evaluate.ab_test}
  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.release.deploy}
  - {<<: *on_cpu, name: default, entrypoint: babylon_rl.flows.release.rollback}

  - {<<: [*on_cpu, *train], name: cpu, parameters: {profile: cpu}}
  - {<<: *train, name: 12gb, parameters: {profile: 12gb}}
  - {<<: *train, name: 16gb, parameters: {profile: 16gb}}
  - {<<: *train, name: 24gb, parameters: {profile: 24gb}}
  - {<<: *train, name: 48gb, parameters: {profile: 48gb}}
  - {<<: *train, name: l40, parameters: {profile: l40}}
  - <<: *train
    name: l40-2gpu
    parameters: {profile: l40-2gpu}
    work_pool: {name: babylon-gpu, job_variables: {env: *env, gpus: 2}}
  - <<: *train
    name: l40-4gpu
    parameters: {profile: l40-4gpu}
    work_pool: {name: babylon-gpu, job_variables: {env: *env, gpus: 4, memory: 80Gi}}
