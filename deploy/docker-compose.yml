# Two replicas on PostgreSQL and SeaweedFS, behind nginx. docs/plant.md has the steps.
x-bucket-keys: &bucket-keys
  AWS_ACCESS_KEY_ID: flawlens
  AWS_SECRET_ACCESS_KEY: ${STORAGE_PASSWORD:?set STORAGE_PASSWORD to long random letters and digits}

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: flawlens
      POSTGRES_PASSWORD: ${STORAGE_PASSWORD:?}
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "flawlens"]
      interval: 3s
      retries: 20
    volumes:
      - database:/var/lib/postgresql
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port, which checks keys, is open to the other containers.
    entrypoint: ["sh", "/seaweedfs.sh", "-dir=/data", "-s3.ip.bind=0.0.0.0", "-volume.max=0"]
    working_dir: /data
    environment:
      <<: *bucket-keys
      WEED_POSTGRES2_HOSTNAME: postgres
      WEED_POSTGRES2_PORT: "5432"
      WEED_POSTGRES2_PASSWORD: ${STORAGE_PASSWORD:?}
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "test", "-e", "/data/syncing"]
      interval: 3s
      retries: 40
    volumes:
      - ./seaweedfs.sh:/seaweedfs.sh:ro
      - objects:/data
    restart: unless-stopped

  replica:
    build:
      context: ..
      target: server
    deploy:
      replicas: 2
    depends_on:
      postgres:
        condition: service_healthy
      s3:
        condition: service_healthy
    env_file: flawlens.env
    environment:
      <<: *bucket-keys
      FLAWLENS_ADMIN_KEY: ${FLAWLENS_ADMIN_KEY:?set FLAWLENS_ADMIN_KEY to a long random key}
      FLAWLENS_DATABASE_URL: postgresql://flawlens@postgres/flawlens
      PGPASSWORD: ${STORAGE_PASSWORD:?}
      FORWARDED_ALLOW_IPS: "*"  # only nginx can reach the replicas
      FLAWLENS_STORE_URL: s3://flawlens
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ALLOW_HTTP: "true"
    volumes:
      - ../models:/models:ro
    stop_grace_period: 30s
    restart: unless-stopped

  nginx:
    image: nginx:stable
    depends_on:
      replica:
        condition: service_healthy
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    restart: unless-stopped

volumes:
  database:
  objects:
