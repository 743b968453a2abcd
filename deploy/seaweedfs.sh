#!/bin/sh
# SeaweedFS as an S3 server that keeps what it has acknowledged. As it comes, it syncs neither the data nor the names:
# so the names go into PostgreSQL, and the data is synced at each write. The file `syncing` appears once that holds.
set -eu
export WEED_LEVELDB2_ENABLED=false WEED_POSTGRES2_ENABLED=true WEED_POSTGRES2_SSLMODE=disable
export WEED_POSTGRES2_USERNAME=flawlens WEED_POSTGRES2_DATABASE=postgres
export WEED_POSTGRES2_CONNECTION_MAX_IDLE=4 WEED_POSTGRES2_CONNECTION_MAX_OPEN=16
cat > filer.toml <<'END'
[postgres2]
enabled = true
createTable = """CREATE TABLE IF NOT EXISTS "%s" (
  dirhash BIGINT, name VARCHAR(65535), directory VARCHAR(65535), meta BYTEA, PRIMARY KEY (dirhash, name))"""
enableUpsert = true
upsertQuery = """INSERT INTO "%[1]s" (dirhash, name, directory, meta) VALUES ($1, $2, $3, $4)
  ON CONFLICT (dirhash, name) DO UPDATE SET directory = EXCLUDED.directory, meta = EXCLUDED.meta"""
END
rm -f syncing
(
  configure() { echo "fs.configure $*" | timeout 20 weed shell -master="${SHELL_TARGET:-127.0.0.1:9333}" 2>&1; }
  until configure | grep -q '"fsync": *true'; do
    kill -0 $$
    configure -locationPrefix=/buckets/ -fsync -apply >/dev/null || sleep 1
  done
  touch syncing
) &
exec weed server -s3 -ip=127.0.0.1 -s3.port.iceberg=0 "$@"
