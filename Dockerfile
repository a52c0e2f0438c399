# One image for `dataprep convert`, `dataprep train`, and Spark's driver and executor pods.
FROM python:3.11-slim-bookworm AS build

WORKDIR /src
COPY . .
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".[all]"

FROM python:3.11-slim-bookworm

# Spark's scripts call ps. libnss-wrapper and the open home folder are for running as another user.
# Debian withdraws a version once it has a security fix, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        libnss-wrapper openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 185 dataprep \
    && useradd --system --uid 185 --gid 185 --create-home dataprep \
    && chmod 1777 /home/dataprep

COPY --from=build /opt/venv /opt/venv
COPY docker/entrypoint.sh /opt/entrypoint.sh

ENV HOME=/home/dataprep \
    PATH=/opt/venv/bin:$PATH \
    SPARK_HOME=/opt/venv/lib/python3.11/site-packages/pyspark \
    PYSPARK_PYTHON=/opt/venv/bin/python \
    PYTHONUNBUFFERED=1

# A number, so that Kubernetes can tell that it is not root.
USER 185:185
WORKDIR /home/dataprep
ENTRYPOINT ["tini", "-s", "--", "/opt/entrypoint.sh"]
CMD ["dataprep", "--help"]
