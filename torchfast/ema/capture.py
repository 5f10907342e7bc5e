"""Updates that are recorded into a CUDA graph, whose replays run no Python."""

from collections.abc import Collection

from torchfast.ema.plan import ModelPlan


class CapturedUpdates(list[object]):
    """Holds for good the tables and the memory that the replays use."""

    def hold(self, plan: ModelPlan, edited_by_train: Collection[str] | None, *used: object) -> None:
        """Raises if the update of this plan cannot be captured."""
        if plan.streams or plan.staging:
            raise RuntimeError("an average on another device cannot be updated in a CUDA graph")
        if edited_by_train:
            raise RuntimeError(
                f"train() edits {min(edited_by_train)}, and the replay of a CUDA graph "
                "cannot call train(); update the EMA outside the graph"
            )
        self.append((plan, *used))
