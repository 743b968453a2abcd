FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/flawlens && /opt/flawlens/bin/pip install --no-cache-dir "/source[plant]"

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --create-home flawlens && install -d -o flawlens /models /data
COPY --from=build /opt/flawlens /opt/flawlens
ENV PATH=/opt/flawlens/bin:$PATH
ENV FLAWLENS_MODELS=/models FLAWLENS_DATA=/data FLAWLENS_HOST=0.0.0.0
VOLUME ["/models", "/data"]

FROM base AS trainer
COPY . /source
RUN pip install --no-cache-dir --extra-index-url https://download.pytorch.org/whl/cpu "/source[train]"
USER flawlens
CMD ["flawlens", "demo", "--no-serve", "--models", "/models"]

FROM base AS server
USER flawlens
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=10s CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen(f\"http://127.0.0.1:{os.environ.get('FLAWLENS_PORT', 8000)}/readyz\", timeout=8)"]
CMD ["flawlens", "serve"]
