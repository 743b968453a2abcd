from pathlib import Path
from typing import Any, Self

from pydantic import AnyHttpUrl, AnyUrl, Field, SecretStr, UrlConstraints, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from flawlens.errors import FlawlensError, first_problem
from flawlens.runtime import CPU_PROVIDER, available_cpus

MEGABYTE = 1_000_000
GIGABYTE = 1000 * MEGABYTE


class MqttUrl(AnyUrl):
    _constraints = UrlConstraints(allowed_schemes=["mqtt", "mqtts"], host_required=True)


class Settings(BaseSettings):
    """Each field is read from FLAWLENS_<NAME>. docs/deployment.md describes them."""

    model_config = SettingsConfigDict(env_prefix="FLAWLENS_", env_ignore_empty=True)

    models: Path = Path("models")
    data: Path = Path("data")
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    admin_key: SecretStr | None = None

    database_url: SecretStr | None = None
    store_url: str | None = Field(None, pattern=r"^s3://[^/]+")

    workers: int = Field(default_factory=available_cpus, ge=1)
    threads: int = Field(1, ge=1)
    provider: str = CPU_PROVIDER
    model_poll_seconds: float = Field(2, gt=0)

    max_upload_mb: float = Field(256, gt=0)
    max_batch: int = Field(64, ge=1)
    max_queue: int = Field(64, ge=1)
    upload_timeout_seconds: float = Field(60, gt=0)
    database_timeout_seconds: float = Field(5, gt=0)

    audit_rate: float = Field(0.01, ge=0, le=1)
    retention_days: float | None = Field(None, gt=0)
    retention_gb: float | None = Field(None, gt=0)

    webhook_url: AnyHttpUrl | None = None
    webhook_secret: SecretStr | None = None
    mqtt_url: MqttUrl | None = None
    mqtt_topic: str = Field("flawlens", pattern=r"^[^#+]+$")

    @model_validator(mode="after")
    def _webhooks_are_signed(self) -> Self:
        if self.webhook_url and not self.webhook_secret:
            raise ValueError("FLAWLENS_WEBHOOK_URL needs FLAWLENS_WEBHOOK_SECRET, which signs each message")
        return self

    @model_validator(mode="after")
    def _replicas_share_everything(self) -> Self:
        if self.database_url and not self.database_url.get_secret_value().startswith(("postgresql", "postgres:")):
            raise ValueError("FLAWLENS_DATABASE_URL must be a postgresql:// URL; leave it out for SQLite")
        if bool(self.database_url) != bool(self.store_url):
            raise ValueError("FLAWLENS_DATABASE_URL and FLAWLENS_STORE_URL go together, or replicas would lack photos")
        return self


def load_settings(**options: Any) -> Settings:
    """Command-line options that were given win over the environment."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        raise FlawlensError(f"Bad setting: {first_problem(error)}") from error
