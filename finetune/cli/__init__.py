"""The command line: `dispatch` runs a command, and each other module implements one."""

from finetune.cli.dispatch import main

__all__ = ["main"]
