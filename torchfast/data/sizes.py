"""The size settings that ADE20kConfig and the transforms share."""

from dataclasses import dataclass

from torchfast.common._config import Config

MAX_SIDE = 8192


@dataclass(frozen=True, kw_only=True)
class Sizes(Config):
    base_size: int = 512
    min_resize_scale: float = 0.5
    max_resize_scale: float = 2.0
    final_size: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("base_size", "min_resize_scale", "max_resize_scale", "final_size")
        if self.max_resize_scale < self.min_resize_scale:
            raise ValueError(
                f"max_resize_scale must be at least min_resize_scale, {self.min_resize_scale}"
            )
        if self.base_size * self.min_resize_scale < 1:
            raise ValueError("base_size times min_resize_scale is less than a pixel")
        if max(self.base_size * self.max_resize_scale, self.final_size) > MAX_SIDE:
            raise ValueError(
                "final_size and base_size times max_resize_scale must be within the limit of "
                f"{MAX_SIDE} pixels"
            )
