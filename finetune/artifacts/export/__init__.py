"""Save, verify, load and upload a trained model or adapter as a standalone folder."""
