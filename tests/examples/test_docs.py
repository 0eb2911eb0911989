"""Every python block of the README and the manual runs. The blocks of a page share one namespace."""

import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from versions import need_transformers

ROOT = Path(__file__).parents[2]


def python_of(markdown):
    """A page's python blocks as one script, each on the lines it has in the page."""
    script = ""
    for token in MarkdownIt().parse(markdown):
        if token.type == "fence" and token.info.split()[:1] == ["python"]:
            script += "\n" * (token.map[0] + 1 - script.count("\n")) + token.content
    return script


def run(script, directory):
    """In a process of its own, because a page may change the default backend or the thread count."""
    (directory / "page.py").write_text(script, "utf-8")
    return subprocess.run(
        [sys.executable, "page.py"], cwd=directory, capture_output=True, text=True, timeout=600, check=False
    )


SCRIPTS = {
    page.relative_to(ROOT).as_posix(): python_of(page.read_text("utf-8"))
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_page_runs(page, tmp_path):
    if "from transformers import" in SCRIPTS[page]:
        need_transformers()
    result = run(SCRIPTS[page], tmp_path)
    assert result.returncode == 0, f"the line numbers of page.py are those of {page}\n{result.stderr}"


def test_a_broken_block_fails_at_its_line_in_the_page(tmp_path):
    lines = [
        "```python",
        "x = 0",
        "```",
        "```text",
        "f(x, *, y)",
        "```",
        "- item",
        "  ```python",
        "  1 / x",
        "  ```",
    ]
    result = run(python_of("\n".join(lines)), tmp_path)
    assert result.returncode != 0
    assert "line 9" in result.stderr
    assert "ZeroDivisionError" in result.stderr
