"""Training Hugging Face Transformers models. Importing this registers `attn_implementation="infeed"`."""

from infeed.integrations.transformers.compaction.model import compact, uncompact
from infeed.integrations.transformers.generation import generate
from infeed.integrations.transformers.isolation import check_isolation
from infeed.integrations.transformers.loss import step_loss, token_logps
from infeed.integrations.transformers.trainer import Trainer, attach

__all__ = [
    "Trainer",
    "attach",
    "check_isolation",
    "compact",
    "generate",
    "step_loss",
    "token_logps",
    "uncompact",
]
