"""Connects to Temporal as its own tools do: by flags, variables and profiles."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import GrpcCompression

from ..activities.encryption import encrypting
from ..activities.loopback import is_loopback
from ..core.errors import RetinueError

DEFAULT_ADDRESS = "localhost:7233"


@dataclass(frozen=True)
class Target:
    """What is not given here comes from `TEMPORAL_*` variables and Temporal's configuration file."""

    address: str | None = None
    namespace: str | None = None
    profile: str | None = None

    def load(self) -> ClientConfigProfile:
        try:
            loaded = ClientConfigProfile.load(self.profile)
        except RuntimeError as error:
            raise RetinueError(f"Temporal's configuration cannot be used: {error}") from None
        return replace(loaded, address=self.address or loaded.address, namespace=self.namespace or loaded.namespace)


async def connect(profile: ClientConfigProfile, **options: Any) -> Client:
    """`options` go to Temporal's `Client.connect`."""
    config: dict[str, Any] = {"target_host": DEFAULT_ADDRESS, **profile.to_client_connect_config(), **options}
    config["data_converter"] = encrypting(config.get("data_converter"))
    if is_loopback(config["target_host"]):
        config.setdefault("grpc_compression", GrpcCompression.NONE)  # It would cost CPU and save nothing.
    try:
        config.setdefault("connect_timeout", timedelta(seconds=10))
        return await Client.connect(**config)
    except (RuntimeError, ValueError) as error:
        cause = next((each for each in ("refused", "dns error", "timed out") if each in str(error)), str(error)[:300])
        raise RetinueError(
            f"Cannot reach Temporal at {config['target_host']} ({cause}). Check that it is running, and "
            "--address or TEMPORAL_ADDRESS."
        ) from None
