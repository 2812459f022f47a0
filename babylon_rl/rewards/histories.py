"""The replay loader, by the name that scoring and the gate import."""

from babylon_rl.envs.loading import ReplayLoader as SharingLoader

__all__ = ["SharingLoader"]
