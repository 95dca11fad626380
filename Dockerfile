# docker build --platform linux/amd64 -t bert-recipes .    See docs/installing.md.
# STACK is `latest`, or `locked` for a V100 or an NVIDIA driver before 580.
ARG STACK=latest

# The platform is fixed, since an ARM host would build an ARM image, in which the locked torch has no CUDA.
# The devel image has the compiler that flash-attn needs. CUDA 12.6 is that of the locked torch.
# hadolint ignore=DL3029
FROM --platform=linux/amd64 nvidia/cuda:12.6.3-devel-ubuntu24.04 AS stack-locked

# The latest torch brings its own CUDA 13 libraries. An image of a later CUDA would ask for a newer driver than 580.
# hadolint ignore=DL3029
FROM --platform=linux/amd64 nvidia/cuda:13.0.2-base-ubuntu24.04 AS stack-latest

# hadolint ignore=DL3006
FROM stack-${STACK}
ARG STACK

# torch.compile needs g++ and Python's headers.
# Ubuntu drops a package's older versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /opt/bert-recipes
RUN python3 -m venv "$VIRTUAL_ENV" && pip install --no-cache-dir uv==0.13.15

# As constraints, the locked stack's file gives its versions without the tools for development.
# The three packages named after it build flash-attn.
# The latest stack is over the caps of Composer and Streaming, so it is installed as it is listed.
COPY pyproject.toml requirements.lock requirements-latest.lock ./
RUN if [ "$STACK" = latest ]; then uv pip install --no-deps --requirement requirements-latest.lock; \
    else uv pip install --requirement pyproject.toml --extra ray --constraint requirements.lock \
    ninja==1.13.0 wheel==0.45.1 setuptools; fi

# flash-attn fetches a built wheel if there is one, and else compiles for hours, so only the locked stack gets it.
ARG MAX_JOBS=4
RUN [ "$STACK" = latest ] || uv pip install --no-build-isolation --no-deps flash-attn==2.8.3

COPY README.md main.py convert_dataset.py ./
COPY yamls yamls
COPY src src
RUN uv pip install --no-deps .

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["python", "-m", "bert_recipes.cli.container"]
