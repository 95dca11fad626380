# docker build -t bert-recipes .    See docs/cloud.md.
# The devel image has the compilers that flash-attn and torch.compile need. CUDA 12.6 is that of the locked torch.
FROM nvidia/cuda:12.6.3-devel-ubuntu24.04

# Ubuntu drops a package's older versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /opt/bert-recipes
RUN python3 -m venv "$VIRTUAL_ENV" && pip install --no-cache-dir uv==0.13.15

# As constraints, the lock file gives its versions without the tools for development.
COPY pyproject.toml requirements.lock ./
RUN uv pip install --requirement pyproject.toml --constraint requirements.lock

# It fetches a built wheel for this torch if there is one, and else compiles, which takes hours.
ARG MAX_JOBS=4
RUN uv pip install --constraint requirements.lock ninja==1.13.0 wheel==0.45.1 setuptools \
    && uv pip install --no-build-isolation --no-deps flash-attn==2.8.3

COPY README.md main.py convert_dataset.py ./
COPY yamls yamls
COPY src src
RUN uv pip install --no-deps .

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["python", "-m", "bert_recipes.cli.container"]
