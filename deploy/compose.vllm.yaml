# Serves a model with vLLM, with a leader, workers and Prometheus. docs/operating.md is the guide.
# It needs a GPU and NVIDIA's container toolkit:
#
#   MODEL=Qwen/Qwen3-0.6B docker compose -f compose.vllm.yaml up --build --wait
name: kvferry-vllm

x-on-gpu: &on-gpu
  # An engine's CUDA memory can be opened only from the same IPC and PID namespaces.
  ipc: host
  pid: host
  ulimits: {memlock: -1}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  token:
    extends: {file: compose.yaml, service: token}
    build:
      args:
        EXTRAS: ${EXTRAS-[cuda]}

  leader:
    extends: {file: compose.yaml, service: leader}

  # One worker for each of the engine's ranks. They take the size of a block from the engine.
  workers:
    <<: *on-gpu
    image: kvferry:local
    pull_policy: never
    command: [up]
    depends_on:
      token: {condition: service_completed_successfully}
    environment:
      KVFERRY_TOKEN_FILE: /run/kvferry/token
      KVFERRY_LEADER: leader:7420
      KVFERRY_RANKS: ${RANKS:-1}
      KVFERRY_HOST_SIZE: ${HOST_SIZE:-16GiB}
      KVFERRY_DISK_SIZE: ${DISK_SIZE:-64GiB}
      KVFERRY_DISK_DIR: /var/lib/kvferry
      KVFERRY_SOCKET_DIR: /run/kvferry-sockets
      KVFERRY_SOCKET_MODE: "660"
      KVFERRY_WORKER_METRICS: 0.0.0.0:7421
    volumes: [token:/run/kvferry:ro, sockets:/run/kvferry-sockets, disk:/var/lib/kvferry]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 12s
    healthcheck:
      test:
        - CMD
        - python3
        - -Sc
        - >-
          import http.client as h; c = h.HTTPConnection('127.0.0.1', 7421);
          c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 10m

  engine:
    <<: *on-gpu
    image: kvferry-vllm:local
    build:
      context: ..
      dockerfile: deploy/Dockerfile.engine
      args:
        ENGINE_IMAGE: ${ENGINE_IMAGE:-vllm/vllm-openai:v0.36.0}
        EXTRAS: ${EXTRAS-[cuda]}
    entrypoint: [vllm, serve]
    command: >-
      ${MODEL:-Qwen/Qwen3-0.6B} --tensor-parallel-size ${RANKS:-1} --enable-prompt-tokens-details
      --kv-transfer-config '{"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry_vllm",
      "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
      "kv_connector_extra_config": {"leader": "leader:7420", "token_file": "/run/kvferry/token"}}'
      ${VLLM_FLAGS:-}
    depends_on:
      workers: {condition: service_healthy}
    environment: [HF_TOKEN]
    # This is the workers' group, which may read the token and open their sockets.
    group_add: ["10001"]
    volumes:
      - token:/run/kvferry:ro
      - sockets:/run/kvferry-sockets
      - models:/root/.cache/huggingface
    ports:
      - 127.0.0.1:${ENGINE_PORT:-8000}:8000
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -Sc
        - >-
          import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000);
          c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 30m

  prometheus:
    extends: {file: compose.yaml, service: prometheus}

volumes:
  token:
  sockets:
  disk:
  models:
  prometheus:
