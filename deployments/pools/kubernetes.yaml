# Each run is a Job, from the images of docker/Dockerfile. Workers need prefect-kubernetes.
# The namespace needs a Secret of environment variables and a ReadWriteMany claim for the home,
# both named babylon-rl. Keep the store in PostgreSQL: SQLite is not safe on a network volume.
- name: babylon-cpu
  type: kubernetes
  description: The schedule, ingest, deploys, and training with the cpu profile.
  base_job_template:
    job_configuration: &job
      name: "{{ name }}"
      env: "{{ env }}"
      namespace: "{{ namespace }}"
      pod_watch_timeout_seconds: 1500  # A GPU node may have to start, and pull the image.
      job_manifest:
        apiVersion: batch/v1
        kind: Job
        metadata: {namespace: "{{ namespace }}", generateName: "{{ name }}-", labels: {}}
        spec:
          backoffLimit: 0
          ttlSecondsAfterFinished: 3600
          template:
            spec:
              parallelism: 1
              completions: 1
              restartPolicy: Never
              terminationGracePeriodSeconds: 150  # Prefect itself allows a run only 30 s of that.
              nodeSelector: "{{ node_selector }}"
              tolerations: "{{ tolerations }}"
              imagePullSecrets: "{{ image_pull_secrets }}"
              runtimeClassName: "{{ runtime_class }}"
              securityContext: {runAsNonRoot: true, fsGroup: 10001}
              volumes:
                - {name: data, persistentVolumeClaim: {claimName: babylon-rl}}
                - {name: shm, emptyDir: {medium: Memory}}
              containers:
                - name: prefect-job
                  image: "{{ image }}"
                  args: "{{ command }}"
                  env: "{{ env }}"
                  envFrom:
                    - secretRef: {name: babylon-rl}
                  volumeMounts:
                    - {name: data, mountPath: /data}
                    - {name: shm, mountPath: /dev/shm}
                  resources:
                    requests: {cpu: "{{ cpus }}", memory: "{{ memory }}"}
                    limits: {nvidia.com/gpu: "{{ gpus }}"}
    variables:
      type: object
      properties: &variables
        name: {title: Name, type: string}
        command: {title: Command, type: string}
        image: {title: Image, type: string, default: "babylon-rl:cpu"}
        env: {title: Environment, type: object, additionalProperties: {type: string}}
        namespace: {title: Namespace, type: string, default: default}
        cpus: {title: CPUs, type: string, default: "2"}
        memory: {title: Memory, type: string, default: 4Gi}
        gpus: {title: GPUs, type: integer}
        node_selector: {title: Node selector, type: object, additionalProperties: {type: string}}
        tolerations: {title: Tolerations, type: array, items: {type: object}}
        image_pull_secrets: {title: Image pull secrets, type: array, items: {type: object}}
        runtime_class: {title: Runtime class, type: string}

- name: babylon-gpu
  type: kubernetes
  description: Training and benchmarks on GPUs.
  base_job_template:
    job_configuration: *job
    variables:
      type: object
      properties:
        <<: *variables
        image: {title: Image, type: string, default: "babylon-rl:cuda"}
        cpus: {title: CPUs, type: string, default: "4"}
        memory: {title: Memory, type: string, default: 32Gi}
        gpus: {title: GPUs, type: integer, default: 1}
