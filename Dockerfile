# For an NVIDIA driver before 580, pass --build-arg CUDA=12.
ARG CUDA=13

# torch's wheels bring the CUDA libraries, so the base image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS cuda13
ENV FINETUNE_CONSTRAINTS=constraints/gpu.txt

# NVIDIA's image for CUDA 12.8 rejects older drivers that torch's CUDA 12.8 build supports.
FROM ubuntu:24.04 AS cuda12
ENV FINETUNE_CONSTRAINTS=constraints/cuda12.txt \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# hadolint ignore=DL3006
FROM cuda${CUDA}
ARG CUDA

# Triton and torch.compile build their launchers with the system's compiler and Python headers.
# Ubuntu keeps only the newest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && install -d -m 1777 /workspace
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/finetune
# The large packages get their own layer, which stays cached when the code changes.
COPY constraints constraints
RUN if [ "$CUDA" = 12 ]; then \
        pip install --no-cache-dir --constraint "$FINETUNE_CONSTRAINTS" --no-deps \
            --index-url https://download.pytorch.org/whl/cu128 torch; \
    fi \
    && pip install --no-cache-dir --constraint "$FINETUNE_CONSTRAINTS" \
        torch xformers transformers accelerate datasets wandb
COPY . .
RUN pip install --no-cache-dir --constraint "$FINETUNE_CONSTRAINTS" '.[gpu,fp8]'

# A run writes only to the volume, so any UID works, even one without an entry in /etc/passwd.
ENV FINETUNE_VOLUME=/workspace \
    HOME=/workspace \
    TORCHINDUCTOR_CACHE_DIR=/workspace/.cache/inductor \
    TRITON_CACHE_DIR=/workspace/.cache/triton \
    USER=finetune \
    PYTHONUNBUFFERED=1
WORKDIR /workspace
VOLUME /workspace
# Hosts that give the volume to root, or add their own SSH server, need --build-arg USER_ID=0.
ARG USER_ID=1000
USER ${USER_ID}

# As PID 1, `accelerate launch` would ignore the SIGTERM of `docker stop`.
ENTRYPOINT ["python", "-m", "finetune.entrypoint"]
CMD ["train", "--config", "neox.yaml"]
