# SGLang with workers in each of its pods. docs/kubernetes.md is the guide.
workers:
  placement: sidecar
  # SGLang has one worker whatever its parallelism, and that worker touches only host memory.
  ranks: 1
  hostSize: 32Gi

engine:
  image: kvferry-sglang:local
  env:
    MODEL: Qwen/Qwen3-0.6B
  command: [python3, -m, sglang.launch_server]
  args:
    - --model-path=$(MODEL)
    - --host=0.0.0.0
    - --port=8000
    - --page-size=64
    - --enable-hierarchical-cache
    - --hicache-storage-backend=dynamic
    - --hicache-storage-backend-extra-config
    - >-
      {"backend_name": "kvferry", "module_path": "kvferry_sglang", "class_name": "KvferryStorage",
      "allocator": "shm", "hicache_storage_pass_prefix_keys": true, $(CONNECTOR_SETTINGS)}
  resources:
    limits: {nvidia.com/gpu: 1}
