# LLAMAPREFIX_API_KEYS=secret serve run replicas.yaml
applications:
  - name: llamaprefix
    import_path: llamaprefix.serve.ray:build_app
    args:
      model: /models/model.gguf
      llama: {n_ctx: 8192, n_threads: 4}
      cache: {ram: 8GiB, directory: /var/cache/llamaprefix}
      replicas: 2
      max_replicas: 8
      gpus_per_replica: 1
