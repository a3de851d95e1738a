# Needs the NVIDIA Container Toolkit.
# MODEL_DIR=... docker compose -f serving/compose.yaml -f serving/compose.gpu.yaml up --build
services:
  model:
    build:
      context: .
      args:
        VARIANT: -gpu
    environment:
      TF_FORCE_GPU_ALLOW_GROWTH: "true"
      # TensorFloat-32 would move answers away from those that evaluation measured.
      NVIDIA_TF32_OVERRIDE: "0"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
