# Each run is a container, from the images of docker/Dockerfile. Workers need prefect-docker.
# A container gets nothing of its worker's environment: put BABYLON_RL_ settings in each pool's
# default for `env`, and secrets in Prefect's blocks.
- name: babylon-cpu
  type: docker
  description: The schedule, ingest, deploys, and training with the cpu profile.
  base_job_template:
    job_configuration: &job
      name: "{{ name }}"
      image: "{{ image }}"
      image_pull_policy: IfNotPresent
      env: "{{ env }}"
      volumes: "{{ volumes }}"
      networks: "{{ networks }}"
      auto_remove: true
      container_create_kwargs: {init: true}
    variables:
      type: object
      properties: &variables
        name: {title: Name, type: string}
        image: {title: Image, type: string, default: "babylon-rl:cpu"}
        env: {title: Environment, type: object, additionalProperties: {type: string}}
        volumes: {title: Volumes, type: array, items: {type: string}, default: ["babylon-rl:/data"]}
        networks: {title: Networks, type: array, items: {type: string}, default: []}

- name: babylon-gpu
  type: docker
  description: Training and benchmarks on GPUs.
  base_job_template:
    job_configuration:
      <<: *job
      container_create_kwargs:
        init: true
        shm_size: 8g  # Ranks talk through shared memory.
        device_requests:
          - {Driver: nvidia, Count: "{{ gpus }}", Capabilities: [[gpu]]}
    variables:
      type: object
      properties:
        <<: *variables
        image: {title: Image, type: string, default: "babylon-rl:cuda"}
        gpus: {title: GPUs, type: integer, default: 1}
