# Two images. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t contournode:cpu .
#   docker build -f docker/Dockerfile --target cuda -t contournode:cuda .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/contournode/bin:$PATH

# torch has a layer of its own, so that an upgrade of the node does not fetch it again.
FROM base AS environment
# To build the LDAP client.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libldap-dev libsasl2-dev
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv /opt/contournode

FROM environment AS install-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" --requirement constraints.txt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[ldap]"

# PyPI's torch for Linux brings the CUDA libraries with it. The driver comes from the host.
FROM environment AS install-cuda
RUN pip install --no-cache-dir --requirement constraints.txt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[ldap]"

FROM base AS node
LABEL org.opencontainers.image.title="contournode"
ENV CONTOURNODE_CONFIG=/etc/contournode/contournode.toml
# The fonts are for Chinese, Japanese and Korean names in the PDF report.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk libldap-2.5-0 \
    && rm -r /var/lib/apt/lists/*
RUN groupadd --gid 10001 contournode \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /var/lib/contournode \
        --shell /usr/sbin/nologin contournode \
    && install -d -m 700 -o contournode -g contournode /var/lib/contournode
COPY docker/healthcheck.py /usr/local/lib/healthcheck.py
WORKDIR /var/lib/contournode
VOLUME /var/lib/contournode
EXPOSE 11112
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["python", "/usr/local/lib/healthcheck.py"]
ENTRYPOINT ["contournode"]
CMD ["serve"]

FROM node AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-cuda /opt/contournode /opt/contournode
RUN contournode init "$CONTOURNODE_CONFIG" --data-dir /var/lib/contournode
USER 10001:10001

# The last stage is the one that is built when no target is named.
FROM node AS cpu
COPY --from=install-cpu /opt/contournode /opt/contournode
RUN contournode init "$CONTOURNODE_CONFIG" --data-dir /var/lib/contournode
USER 10001:10001
