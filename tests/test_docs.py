"""The manual's links, config keys, commands and scripts exist, and it covers every option."""

import re
import shlex

import pytest

from finetune.cli.arguments import COMMANDS, parse
from finetune.config import apply_overrides
from finetune.config.document import mapping_of
from finetune.config.schema import dotted_keys
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_the_readme_lists_the_page_and_its_links_resolve(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_keys_exist_and_commands_parse(page):
    text = page.read_text().replace("\\\n", "")
    sections = "|".join({key.partition(".")[0] for key in dotted_keys()})
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]*[a-z])[`=]", text))
    files = {name for name in named if name.endswith((".py", ".json"))}
    named = {mapping_of(name) or name for name in named}
    assert named - files <= set(dotted_keys())
    for block in re.findall("```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(
            r"^finetune (.*)", block.replace("[KEY=VALUE ...]", ""), re.MULTILINE
        ):
            overrides = parse(shlex.split(line, comments=True)).overrides
            apply_overrides({"model.name": "m", "data.train": "d"}, overrides)


@each_page
def test_the_scripts_and_configs_that_a_page_names_exist(page):
    for path in re.findall(r"\b(?:benchmarks|configs)/[\w.-]+\.(?:py|yaml)", page.read_text()):
        assert (ROOT / path).is_file(), path


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_the_command_and_its_options(command, capsys):
    reference = (ROOT / "docs" / "commands.md").read_text()
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert f"| `finetune {command}` |" in reference
    assert "--json" in options
    assert options <= set(re.findall(r"--[a-z-]+", reference))
