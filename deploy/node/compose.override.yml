# Copy this beside the node's docker-compose.yml as docker-compose.override.yml, and give the
# service the name that it has there. Delete the copy to go back to the stock worker.
services:
  crynux_node:
    image: crynux-node-launch
    pull_policy: never
    # NCCL's shared-memory transport outgrows Docker's 64 MB.
    shm_size: 1gb
    volumes:
      # The records of what is verified, and the tasks kept to replay, which hold prompts.
      - crynux-launch:/app/crynux-launch

volumes:
  crynux-launch:
