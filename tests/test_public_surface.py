import re
from pathlib import Path

import pytest

import foredraft

ROOT = Path(__file__).parents[1]


def test_the_package_exports_exactly_the_names_that_the_docs_promise():
    table = (ROOT / "docs/api.md").read_text().partition("\n## ")[0]
    promised = {name for row in re.findall(r"^\|.*", table, re.M) for name in re.findall(r"`(\w+)`", row)}
    assert promised == set(foredraft.__all__)
    assert all(getattr(foredraft, name) for name in promised)


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )


@pytest.mark.real
def test_the_readme_examples_run(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)), {})
    assert "'generated_text': 'Once upon a time" in capsys.readouterr().out
