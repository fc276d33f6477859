FROM python:3.11-slim-bookworm AS build

# PyTorch's build: cpu, or a CUDA one such as cu130.
ARG TORCH=cpu

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# constraints.txt pins the versions.
# hadolint ignore=DL3013
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt \
        --index-url "https://download.pytorch.org/whl/${TORCH}" --no-deps torch torchvision
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .


FROM python:3.11-slim-bookworm

ENV PATH=/opt/venv/bin:$PATH
COPY --from=build /opt/venv /opt/venv
COPY docker/setup.sh /demo/setup.sh
# A named volume takes its owner from the folder that it is first mounted on.
RUN useradd --create-home --uid 1000 novalayer \
    && install -d -o novalayer -g novalayer /demo/post /demo/runs /demo/server /demo/site
USER 1000
WORKDIR /demo
CMD ["novalayer", "--help"]
