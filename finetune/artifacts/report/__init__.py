"""A run's summary, and report.html: a single file that needs no network and runs no script."""
