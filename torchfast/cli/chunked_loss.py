"""A language model whose logits never exist for all tokens at once, as in torchtune and Liger."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def suits(model: Any) -> bool:
    return not model.config.is_encoder_decoder and model.can_generate()


class WithChunkedLoss(nn.Module):
    def __init__(self, model: Any, chunks: int) -> None:
        super().__init__()
        self.model, self.chunks = model, chunks

    def forward(self, labels: Tensor, **inputs: Any) -> Any:
        model = getattr(
            self.model, "get_base_model", lambda: self.model
        )()  # without peft's wrapper
        hidden, head = model.base_model(**inputs)[0].flatten(0, 1), model.get_output_embeddings()

        def loss(hidden: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(head(hidden).float(), labels, reduction="sum")

        parts = zip(hidden.chunk(self.chunks), labels.flatten().chunk(self.chunks), strict=True)
        return sum(checkpoint(loss, *part, use_reentrant=False) for part in parts)
