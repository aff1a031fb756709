# Puts the workers' device pools in GPU memory. It needs NVIDIA's container toolkit:
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build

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

x-rank-0: &rank-0
  <<: *on-gpu
  environment:
    KVFERRY_GPU: ${GPU_OF_RANK_0:-0}

x-rank-1: &rank-1
  <<: *on-gpu
  environment:
    KVFERRY_GPU: ${GPU_OF_RANK_1:-0}

services:
  token:
    build:
      args:
        EXTRAS: "[cuda]"
  default-0: *rank-0
  default-1: *rank-1
  second-0: *rank-0
  second-1: *rank-1
