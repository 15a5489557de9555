FROM python:3.15-slim

ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1
# On a GPU, Triton compiles a small launcher in C.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
WORKDIR /source
# The dependencies have a layer of their own, which a change to the source leaves alone.
COPY pyproject.toml constraints.txt ./
RUN pip install --constraint constraints.txt uv \
    && uv pip install --constraints constraints.txt --requirements pyproject.toml
COPY . .
RUN uv pip install --no-deps --build-constraints constraints.txt .

# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 1000 normalworld \
    && install --directory --owner normalworld --group normalworld /store /cache
USER normalworld
WORKDIR /home/normalworld
ENV NORMALWORLD_STORE=/store HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME ["/store", "/cache"]
EXPOSE 8080

ENTRYPOINT ["normalworld"]
CMD ["worker"]
