# Build it in the repository's root: docker build -f examples/deploy/Dockerfile -t sandbox .
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml hatch_build.py README.md LICENSE /tmp/source/
COPY sandbox /tmp/source/sandbox
COPY policies /tmp/source/policies
COPY profiles /tmp/source/profiles
# The image has no compiler, so pip fetches one for the build and leaves none behind.
RUN pip install --no-cache-dir /tmp/source && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 worker && install -d -o worker /project \
    && install -d -o worker -m 700 /state
USER 1000
# A folder below the volume, so that the launcher makes it with a private mode.
ENV SANDBOX_STATE_DIR=/state/sandbox
WORKDIR /project
ENTRYPOINT ["sandbox"]
