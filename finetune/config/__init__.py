"""The config: its schema and its loader. Nothing here imports torch, so a typo fails at once."""

from finetune.config.document import to_yaml
from finetune.config.load import apply_overrides, load_config, with_values
from finetune.config.schema import Config

__all__ = ["Config", "apply_overrides", "load_config", "to_yaml", "with_values"]
