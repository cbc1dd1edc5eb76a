# From the repository's root: docker build -f deploy/container/Dockerfile -t gpumond .
FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY gpumond gpumond
COPY deploy/prometheus/recording.yml.j2 deploy/prometheus/
RUN python -m venv /opt/gpumond && /opt/gpumond/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/gpumond /opt/gpumond
RUN useradd --uid 9466 gpumond && install -d -o gpumond /run/gpumond
USER 9466
# The NVIDIA Container Toolkit mounts the host's NVML for `utility`.
ENV PATH=/opt/gpumond/bin:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=utility \
    GPUMOND_STATE_DIR=/run/gpumond \
    GPUMOND_WEB_LISTEN_ADDRESS=:9466
# Clients outside the container's network namespace get no names of users or processes, unless
# they authenticate or you list their addresses in GPUMOND_WEB_TRUSTED_CLIENTS.
EXPOSE 9466
ENTRYPOINT ["gpumond"]
CMD ["run"]
