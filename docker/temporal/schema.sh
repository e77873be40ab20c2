#!/bin/sh
# Brings Temporal's two databases up to date, making them on the first start.
set -eu

sql() { temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db "$database" "$@"; }
update() { sql update-schema -d "/etc/temporal/schema/postgresql/v12/$schema/versioned"; }

for pair in temporal:temporal temporal_visibility:visibility; do
  database=${pair%:*} schema=${pair#*:}
  if ! update; then
    echo "Setting up the database $database."
    sql create
    sql setup-schema -v 0.0
    update
  fi
done
