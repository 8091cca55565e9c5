"""Translate the config of axolotl, LLaMA-Factory or TRL into ours. Nothing here imports torch.

| module | holds |
|---|---|
| `translate` | the way in: read a file, tell whose it is, and translate it |
| `ledger` | the result, which accounts for every key of the file |
| `listing` | that account as text |
| `axolotl`, `llama_factory`, `trl` | each trainer's own keys and defaults |
| `training_args`, `adapters`, `sources`, `templates` | what the trainers have in common |
| `unmatched` | the keys that have no counterpart here, each with its reason |
"""
