import pytest

from tests.processes import PYTHON, run

XFORMERS = """
import importlib.util
FOUND = bool(importlib.util.find_spec("flash_attn"))
if FOUND:
    import flash_attn.flash_attn_interface
"""
SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from finetune.ops.attention.xformers import _fmha
found = _fmha().FOUND
import flash_attn.cute
print(found)
"""


@pytest.mark.parametrize("has_version_2", [False, True])
def test_xformers_imports_beside_flash_attention_4(tmp_path, has_version_2):
    files = {"xformers/__init__.py": "", "xformers/ops/fmha.py": XFORMERS, "flash_attn/cute.py": ""}
    files |= {"flash_attn/flash_attn_interface.py": ""} if has_version_2 else {}
    for name, text in (files | {"flash_attn/__init__.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    status, out, err = run([*PYTHON, "-c", SCRIPT, str(tmp_path)], {})
    assert (status, out.strip()) == (0, str(has_version_2)), err
