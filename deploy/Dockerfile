# The OpenAI-compatible server. From the checkout's root:
#   docker build --file deploy/Dockerfile --tag crynux-launch .
FROM rust:1.95-slim-bookworm AS build
# Debian keeps only the latest version of a package.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3 python3-pip \
    && rm -rf /var/lib/apt/lists/*
ENV CRYNUX_LAUNCH_HOME=/opt/crynux-launch
WORKDIR /src
# libtorch comes first, so that a change to the sources does not download it again.
COPY Cargo.toml ./
COPY scripts/setup scripts/
COPY scripts/requirements scripts/requirements
RUN scripts/setup
COPY . .
RUN scripts/crynux-launch setup

# No CUDA image is needed: libtorch brings NVIDIA's libraries, and the container runtime the driver.
FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 crynux \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /data crynux \
    && install --directory --owner crynux --group crynux /data
# The rank looks for libtorch where it was built against it.
COPY --from=build /opt/crynux-launch /opt/crynux-launch
COPY --from=build /src/target/release/crynux-launch /src/target/release/crynux-rank /usr/local/bin/
# On this address the server starts only with CRYNUX_LAUNCH_API_KEY, a key file or --no-api-key.
ENV CRYNUX_LAUNCH_LISTEN=0.0.0.0:8000 \
    HF_HOME=/data/huggingface \
    XDG_CACHE_HOME=/data/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /data
# Models and compiled kernels.
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["sh", "-c", "curl --fail --silent --noproxy '*' \"http://127.0.0.1:${CRYNUX_LAUNCH_LISTEN##*:}/health\""]
ENTRYPOINT ["crynux-launch"]
CMD ["serve"]
