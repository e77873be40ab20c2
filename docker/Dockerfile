# A Retinue worker. Build it from the repository's root: docker build -f docker/Dockerfile -t retinue-worker .
FROM python:3.13.18-slim-bookworm AS build
COPY . /src
RUN python -m venv /opt/retinue
RUN /opt/retinue/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[otel]"

FROM python:3.13.18-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home retinue \
    && install -d -o retinue -g retinue -m 700 /data
COPY --from=build /opt/retinue /opt/retinue
ENV PATH=/opt/retinue/bin:$PATH
ENV RETINUE_HOME=/data
ENV RETINUE_METRICS=0.0.0.0:9464
ENV RETINUE_LOG_FORMAT=json
# Without an address, a worker would start a development server of its own.
ENV TEMPORAL_ADDRESS=temporal:7233
USER 10001:10001
# Mount or copy your project here: agents.yaml, its tools, documents and public keys.
WORKDIR /project
VOLUME /data
EXPOSE 9464
ENTRYPOINT ["retinue"]
CMD ["worker"]
