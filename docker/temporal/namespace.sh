#!/bin/sh
# Waits for Temporal, and makes the namespace unless it is there.
set -eu

name=${TEMPORAL_NAMESPACE:-default}
for _ in $(seq 60); do
  temporal operator namespace describe --namespace "$name" >/dev/null 2>&1 && exit 0
  temporal operator namespace create --namespace "$name" --retention "$RETENTION" || sleep 2
done
echo "The namespace $name could not be made at $TEMPORAL_ADDRESS. See the log of the temporal service." >&2
exit 1
