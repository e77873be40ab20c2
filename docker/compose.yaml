# Temporal on PostgreSQL, its Web UI, workers, Prometheus and Grafana, on one machine. See docs/deployment.md.
name: retinue

x-password: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in docker/.env}

services:
  postgres:
    image: postgres:16.15
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *password
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, which stays closed while the image is still setting up the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]
      interval: 3s
      retries: 40

  schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [/bin/sh, /setup/schema.sh]
    environment:
      SQL_PASSWORD: *password
    volumes: [./temporal:/setup:ro]
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: 5432
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: config/dynamicconfig/settings.yaml
      TEMPORAL_VERSION_CHECK_DISABLED: 1
    volumes: [./temporal:/etc/temporal/config/dynamicconfig:ro]
    ports: ["127.0.0.1:7233:7233"]
    depends_on:
      schema: {condition: service_completed_successfully}

  namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [/bin/sh, /setup/namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      RETENTION: ${RETENTION:-30d}
    volumes: [./temporal:/setup:ro]
    depends_on: [temporal]

  ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NOTIFY_ON_NEW_VERSION: "false"
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [temporal]

  worker:
    build: {context: .., dockerfile: docker/Dockerfile}
    restart: unless-stopped
    init: true
    # Running activities get 30 s to finish. A write that is killed sooner ends with an unknown outcome.
    stop_grace_period: 45s
    deploy: {replicas: "${WORKERS:-2}"}
    env_file: [{path: worker.env, required: false}]
    volumes:
      - ${RETINUE_PROJECT:?Set RETINUE_PROJECT in docker/.env to the folder that holds agents.yaml}:/project:ro
      # Every worker must see the same long results and the same archive.
      - retinue:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      namespace: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.11.3
    restart: unless-stopped
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.4.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set GRAFANA_PASSWORD in docker/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/retinue.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

volumes:
  postgres:
  retinue:
  prometheus:
  grafana:
