"""Upload a result to the Hugging Face Hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from finetune.utils.errors import InputError, RunError, first_line

REFUSALS = (401, 403)


def require_pushable(name: str) -> None:
    """All that can be told without the network."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"--push: {name!r} is no name on the Hub. Give OWNER/NAME.") from None
    if not get_token():
        raise InputError("--push: there is no token. Set HF_TOKEN to one that may write.")


def push(folder: Path, name: str, public: bool) -> str:
    """Returns the address. Nothing becomes public unless `public` says so."""
    api = HfApi()
    again = shlex.join(["finetune", "export", str(folder), "--push", name, *["--public"] * public])
    try:
        address = api.create_repo(name, private=not public, exist_ok=True)
        if api.model_info(address.repo_id).private == public:
            state, cure = ("private", "Leave out") if public else ("public", "Add")
            raise InputError(
                f"--push: {name} exists and is {state}, so nothing was uploaded. {cure} --public, "
                f"or give another name. The export is whole in {folder}."
            )
        api.upload_folder(folder_path=folder, repo_id=address.repo_id, commit_message="Add a model")
    except RunError:
        raise
    except Exception as error:  # the Hub, its HTTP client and its storage share no base class
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in REFUSALS
        cure = "Set HF_TOKEN to a token that may write there, and run" if refused else "Try again"
        raise (InputError if refused else RunError)(
            f"--push: cannot upload to {name} ({first_line(error)}). The export is whole.\n"
            f"{cure}: {again}"
        ) from None
    return str(address)
