# torch's wheels bring the CUDA libraries, so the base image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# Triton and torch.compile build their launchers with the system's compiler and Python headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    FINETUNE_CACHE=/cache/finetune \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton

WORKDIR /app
# The pinned packages get a layer of their own, which a change of the code leaves cached.
COPY constraints constraints
RUN python3 -m venv /opt/venv \
    && pip install -c constraints/gpu.txt torch xformers transformers accelerate datasets wandb
COPY . .
RUN pip install -c constraints/gpu.txt -e '.[gpu]'

VOLUME ["/cache", "/app/runs"]
# As process 1, `accelerate launch` would ignore the SIGTERM of `docker stop`.
ENTRYPOINT ["python", "-m", "finetune.entrypoint"]
CMD ["accelerate", "launch", "train.py", "--config", "neox.yaml"]
