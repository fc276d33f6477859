# Gives the sites a GPU. It needs the NVIDIA Container Toolkit:
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  permissions:
    build:
      args: { TORCH: cu130 }
  site-a: *gpu
  site-b: *gpu
  site-c: *gpu
