# Build from the repository's root: docker build -f deploy/Dockerfile .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
RUN command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
# Further extras, such as [cuda].
ARG EXTRAS=
COPY . /source
# pip treats the C extension as optional, so the import below fails the build if it is missing.
RUN python -m venv /opt/kvferry \
 && /opt/kvferry/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
    '/source[events,kubernetes,object-store]' "/source$EXTRAS" \
 && /opt/kvferry/bin/python -c 'import kvferry_worker.copy.cpu._native' \
 && /opt/kvferry/bin/pip uninstall --yes pip setuptools

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --create-home kvferry \
 && install -d -o kvferry -g kvferry -m 700 /var/lib/kvferry \
 && install -d -o kvferry -g kvferry -m 750 /run/kvferry /run/kvferry-sockets
COPY --from=build /opt/kvferry /opt/kvferry
ENV PATH=/opt/kvferry/bin:$PATH
USER 10001
ENTRYPOINT ["kvferry"]
CMD ["--help"]
