"""Training Hugging Face Transformers models from a Loader."""

from infeed.integrations.transformers.isolation import check_isolation
from infeed.integrations.transformers.loss import step_loss
from infeed.integrations.transformers.trainer import Trainer

__all__ = ["Trainer", "check_isolation", "step_loss"]
