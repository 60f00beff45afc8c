# Build from the repository's root: docker build -f deploy/Dockerfile -t racktel .
# Any base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12.8-slim-bookworm

FROM ${BASE_IMAGE} AS build
# Optional parts, such as mqtt,postgres.
ARG EXTRAS=postgres
COPY . /source
WORKDIR /source
# With wheels in deploy/wheels, nothing is fetched.
RUN if ls deploy/wheels/*.whl >/dev/null 2>&1; then \
        export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source/deploy/wheels; \
    fi \
    && python3 -m venv /opt/racktel \
    && /opt/racktel/bin/pip install --quiet --no-cache-dir --disable-pip-version-check \
        --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/racktel/bin/pip uninstall --quiet --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/racktel /opt/racktel
RUN install -d -o 10001 -g 10001 /var/lib/racktel
ENV PATH=/opt/racktel/bin:$PATH RACKTEL_STATE_DIR=/var/lib/racktel PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["racktel"]
CMD ["run", "node"]
