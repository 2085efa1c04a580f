# An 8B model on one GPU, for this machine's users. Every folder under ~/adapters is a `model`.
#
#   loramux serve --config examples/one_gpu.yaml

http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: loramux
    import_path: loramux_serve:build_app
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      max_model_len: 32768
      adapter_dirs: [~/adapters]
