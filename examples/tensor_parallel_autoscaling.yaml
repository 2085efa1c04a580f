# A 70B model on a Ray cluster: one to four replicas of four GPUs each, shared by two tenants.
#
#   serve deploy examples/tensor_parallel_autoscaling.yaml
#
# Every node needs loramux with its `s3` extra, credentials for the model and the bucket, and the
# two files of keys.

http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: loramux
    import_path: loramux_serve:build_app
    args:
      model: meta-llama/Llama-3.3-70B-Instruct
      max_model_len: 32768
      device: cuda  # waits for GPU nodes, where `auto` would settle for the CPUs that are there
      tensor_parallel: 4
      replicas: 1
      max_replicas: 4
      scale_down_delay_s: 600
      ingress_replicas: 2
      state_dir: s3://example-bucket/loramux/state
      allowed_sources: [s3://example-bucket/adapters/]
      # allow_open_metrics: true  # behind the inference gateway, whose scraper has no key
      tenants:
        platform:
          admin: true
          keys_file: /run/secrets/platform-keys
        search:
          keys_file: /run/secrets/search-keys
          tokens_per_minute: 2000000
          max_adapter_bytes: 20GiB
