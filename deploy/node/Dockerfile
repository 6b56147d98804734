# A Crynux node whose worker is crynux-launch. From the checkout's root:
#   docker build --file deploy/node/Dockerfile --tag crynux-node-launch .
# The tag names the release and the blockchain: -base or -near. Give the image that you run now.
ARG NODE_IMAGE=ghcr.io/crynux-network/crynux-node:3.5.0-base

FROM rust:1.95-slim-bookworm AS rust

# On the node's own image, so that the programs fit its glibc and load its torch.
# hadolint ignore=DL3006
FROM ${NODE_IMAGE} AS build
# Ubuntu keeps only the latest version of a package.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ \
    && rm -rf /var/lib/apt/lists/*
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup
WORKDIR /src
COPY . .
RUN scripts/crynux-launch setup --torch /app

# hadolint ignore=DL3006
FROM ${NODE_IMAGE}
COPY --from=build /src/target/release/crynux-launch /src/target/release/crynux-rank \
    /opt/crynux-launch/target/release/
COPY deploy/node/hook.py /opt/crynux-launch/deploy/node/
RUN /opt/crynux-launch/target/release/crynux-launch setup --torch /app \
    && /opt/crynux-launch/deploy/node/hook.py install /app
