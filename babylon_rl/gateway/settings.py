"""The sections of the settings that the gateway reads."""

from typing import Protocol

from pydantic import SecretStr

from babylon_rl.models.vllm import VllmClientSettings
from babylon_rl.settings import BenchmarkSettings, GameRules, HardwareSettings, RewardSettings
from babylon_rl.settings.serve import ServeSettings
from babylon_rl.store.blobs import BlobSettings


class BackendSettings(VllmClientSettings, BlobSettings, Protocol):
    """What a back end needs in order to fetch, load and run a version."""

    @property
    def serve(self) -> ServeSettings: ...
    @property
    def hardware(self) -> HardwareSettings: ...


class GatewaySettings(BackendSettings, Protocol):
    """Everything that the gateway reads. `Settings` has these, among others."""

    @property
    def benchmark(self) -> BenchmarkSettings: ...
    @property
    def rules(self) -> GameRules: ...
    @property
    def rewards(self) -> RewardSettings: ...
    @property
    def store_url(self) -> SecretStr | None: ...
    @property
    def lease_seconds(self) -> float: ...
    @property
    def api_key(self) -> SecretStr | None: ...
    @property
    def agent_keys(self) -> SecretStr | None: ...
    @property
    def fallback_api_key(self) -> SecretStr | None: ...
