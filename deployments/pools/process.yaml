# Each run is a process beside its worker, and gets the worker's environment and cards.
- name: babylon-cpu
  type: process
  description: The schedule, ingest, deploys, and training with the cpu profile.
  base_job_template: &template
    job_configuration:
      # Named outright, so that a run stays in its worker's process group and ends with it.
      command: python -P -m prefect.engine
      working_dir: .  # The worker's own, so that relative paths mean what they did to `up`.
      env: "{{ env }}"
    variables:
      type: object
      properties:
        env: {title: Environment, type: object, additionalProperties: {type: string}}

- name: babylon-gpu
  type: process
  description: Training and benchmarks on GPUs.
  base_job_template: *template
