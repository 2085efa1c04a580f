# An 8B model on Kubernetes, with one to four replicas of one GPU each. It needs the KubeRay operator,
# an image of Ray with loramux and its `s3` extra installed, and a bucket.
#
#   kubectl create secret generic loramux --from-literal=PLATFORM_KEYS=... \
#     --from-literal=HF_TOKEN=... --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f examples/kuberay.yaml
#   kubectl port-forward service/loramux-serve-svc 8000

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: loramux
spec:
  # KubeRay's default upgrade runs a second cluster beside the first, and two servers must not share
  # a state_dir. Changes to serveConfigV2 are still applied in place.
  upgradeStrategy:
    type: None
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: loramux
        import_path: loramux_serve:build_app
        args:
          model: meta-llama/Llama-3.1-8B-Instruct
          max_model_len: 32768
          device: cuda  # waits for GPU pods, where `auto` would settle for the head's CPUs
          replicas: 1
          max_replicas: 4
          ingress_replicas: 2
          state_dir: s3://example-bucket/loramux/state
          allowed_sources: [s3://example-bucket/adapters/]
          # allow_open_metrics: true  # behind the inference gateway, whose scraper has no key
          tenants:
            platform:
              admin: true
              keys_env: PLATFORM_KEYS
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # which keeps the engines off the head
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/loramux:0.1.0
              env:
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: loramux_serve:proxy_middleware
              envFrom:
                - secretRef: {name: loramux}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/loramux:0.1.0
                env:
                  - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                    value: loramux_serve:proxy_middleware
                envFrom:
                  - secretRef: {name: loramux}
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
