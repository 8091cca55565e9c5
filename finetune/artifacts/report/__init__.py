"""A run's summary, and the report pages: single files that need no network and run no script.

`summary` and `page` show one run, with the `regression` and the `verdict` on its `task`. `overlay`
shows the `results` of several runs and their `ranking`, and imports no torch.
"""
