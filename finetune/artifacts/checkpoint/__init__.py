"""Checkpoints: their format, and how they are written beside training. See docs/resume.md."""
