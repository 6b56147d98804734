# export CRYNUX_LAUNCH_API_KEY=$(openssl rand -hex 32)
# CRYNUX_LAUNCH_MODEL=Qwen/Qwen3-8B docker compose --file deploy/compose.yml up --detach
name: crynux-launch

services:
  crynux-launch:
    image: crynux-launch
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Add any other CRYNUX_LAUNCH_ variable here.
    environment:
      CRYNUX_LAUNCH_MODEL: ${CRYNUX_LAUNCH_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # Other containers can reach the port, wherever it is published.
      CRYNUX_LAUNCH_API_KEY: ${CRYNUX_LAUNCH_API_KEY:?set it to the key that clients must send}
      # The name by which other services reach it.
      CRYNUX_LAUNCH_ALLOW_HOST: ${CRYNUX_LAUNCH_ALLOW_HOST:-crynux-launch}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      # 8000:8000 lets other machines in.
      - 127.0.0.1:8000:8000
    volumes:
      - models:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    # NCCL's shared-memory transport outgrows Docker's 64 MB.
    shm_size: 1gb
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the drain's 25 s and the end of the ranks.
    stop_grace_period: 35s
    # Unlike the systemd unit, this also tries again after wrong options or a lost card.
    restart: unless-stopped

volumes:
  models:
