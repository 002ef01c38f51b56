# From the repository's root:
#   docker build -f deploy/Dockerfile --target coordinator -t training-guard:0.1.0 .
#   docker build -f deploy/Dockerfile --target training -t training-guard-training:0.1.0 .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml README.md LICENSE /src/
COPY guard /src/guard
COPY agents /src/agents

FROM source AS coordinator-environment
COPY deploy/install_coordinator.py /src/deploy/
RUN python /src/deploy/install_coordinator.py /opt/guard


FROM ${PYTHON_IMAGE} AS training
# torch.compile needs a compiler. NCCL falls back to TCP without the verbs libraries. KubeRay 1.5 probes with wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers wget \
    && rm -rf /var/lib/apt/lists/*
# On Linux, torch's default wheels bring their own CUDA libraries. Ray's job server is in ray[default].
ARG TORCH=torch==2.13.0
ARG RAY=ray[default,train]==2.61.*
# With NVML, the incident of a failed GPU gives its Xids and ECC errors.
ARG NVML=nvidia-ml-py
RUN pip install --no-cache-dir "${TORCH}" "${RAY}" "${NVML}"
RUN --mount=from=source,source=/src,target=/src pip install --no-cache-dir /src
# OpenShift runs a pod under an id of its own, in group 0.
RUN useradd --uid 10001 --user-group guard && install -d -o guard -g 0 -m 775 /app /home/guard
ENV HOME=/home/guard
# Where some clusters mount the node's driver.
ENV PATH=${PATH}:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /app
CMD ["guard", "--help"]


FROM ${PYTHON_IMAGE} AS coordinator
RUN useradd --uid 10001 --user-group guard && install -d -o guard -g guard /var/lib/guard
COPY --from=coordinator-environment /opt/guard /opt/guard
# With the address and the server's own certificate set, `guard status` in the container needs no options.
ENV PATH=/opt/guard/bin:${PATH} GUARD_ADDRESS=127.0.0.1:7450 GUARD_TLS_CA=/var/lib/guard/coordinator.crt
USER 10001:10001
WORKDIR /var/lib/guard
VOLUME /var/lib/guard
EXPOSE 7450 9450
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9450/healthz')"]
ENTRYPOINT ["guard"]
CMD ["serve", "--dir", "/var/lib/guard", "--listen", "0.0.0.0:7450", "--metrics", "0.0.0.0:9450"]
