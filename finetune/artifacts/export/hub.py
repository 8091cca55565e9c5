"""Upload a saved model to the Hugging Face Hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from finetune.utils.errors import InputError, RunError, first_line

AUTH_ERRORS = (401, 403)


def require_pushable(name: str) -> None:
    """Check the repository name and that a token is set, without using the network."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"--push: {name!r} is no name on the Hub. Give OWNER/NAME.") from None
    if not get_token():
        raise InputError("--push: there is no token. Set HF_TOKEN to one that may write.")


def push(folder: Path, name: str, public: bool) -> str:
    """Upload `folder` and return its URL. An existing repo's visibility must match `public`."""
    api = HfApi()
    retry = shlex.join(["finetune", "export", str(folder), "--push", name, *["--public"] * public])
    try:
        url = api.create_repo(name, private=not public, exist_ok=True)
        if api.model_info(url.repo_id).private == public:
            state, fix = ("private", "Leave out") if public else ("public", "Add")
            raise InputError(
                f"--push: {name} exists and is {state}, so nothing was uploaded. {fix} --public, "
                f"or give another name. The export is whole in {folder}."
            )
        api.upload_folder(folder_path=folder, repo_id=url.repo_id, commit_message="Add a model")
    except RunError:
        raise
    except Exception as error:  # the Hub, its HTTP client and its storage share no base class
        denied = isinstance(error, HfHubHTTPError) and error.response.status_code in AUTH_ERRORS
        fix = "Set HF_TOKEN to a token that may write there, and run" if denied else "Try again"
        raise (InputError if denied else RunError)(
            f"--push: cannot upload to {name} ({first_line(error)}). The export is whole.\n"
            f"{fix}: {retry}"
        ) from None
    return str(url)
