"""Compare the options of `accelerate launch` with the run's config."""

from finetune.config import Config
from finetune.distributed.group import Group


def check_launcher_options(config: Config, group: Group) -> None:
    """Warn of each launcher option that the user set and that this run does not follow."""
