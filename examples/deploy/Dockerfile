# An agent with TensorRT. From the root of the repository:
#   docker build -f examples/deploy/Dockerfile --build-arg PYTHON=3.11 -t trtfleet .
#   docker run --init --gpus all --network host --shm-size 256m --user "$(id -u)" \
#     -v ~/.local/state/trtfleet/token:/run/token:ro -v trtfleet-cache:/data \
#     trtfleet --address lab-head:6379
# PYTHON has to be the head's minor version.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim
COPY . /source
RUN pip install --no-cache-dir "/source[tensorrt]" && rm -r /source && install -d -m 1777 /data
ENV HOME=/data RAY_AUTH_TOKEN_PATH=/run/token NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["trtfleet", "agent", "start", "--foreground"]
