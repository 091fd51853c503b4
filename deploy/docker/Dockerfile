# The small image, for the gateway, the preprocessor and the load test. With EXTRA=cpu it also has
# torch and vLLM, for encoders and decoders without a GPU.
# The base must have Python 3.11 or newer and venv.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}
ARG EXTRA=

WORKDIR /src
COPY pyproject.toml ./
COPY requirements requirements
# The lock holds the development tools too, so it only constrains what the package asks for.
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --quiet --no-cache-dir "$(grep -o '^uv==[0-9.]*' requirements/lock.txt)" \
    && /opt/uv/bin/uv venv --quiet --no-cache --python python3 /opt/chiasm \
    && /opt/uv/bin/uv pip install --quiet --no-cache --python /opt/chiasm --compile-bytecode \
        --constraint requirements/lock.txt \
        --requirement pyproject.toml ${EXTRA:+--extra "$EXTRA" --extra nixl}

COPY . .
RUN /opt/uv/bin/uv pip install --quiet --no-cache --python /opt/chiasm --compile-bytecode --no-deps .

# The root can be read-only: all that is written goes below /tmp, and models go to /models.
# torch needs USER where the id has no name.
ENV PATH=/opt/chiasm/bin:$PATH HOME=/tmp USER=chiasm HF_HOME=/models CHIASM_HOST=0.0.0.0
RUN install -d -o 10001 -g 10001 /models
WORKDIR /tmp
USER 10001:10001
ENTRYPOINT ["chiasm"]
