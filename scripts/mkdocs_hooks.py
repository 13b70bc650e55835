"""Make the README the site's first page, and unlink what lies outside docs/."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

README = Path(__file__).parents[1] / "README.md"


def on_files(files: Files, config: Any) -> Files:
    text = README.read_text(encoding="utf-8").replace("](", "](../").replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    outside = re.escape("../" * len(Path(page.file.src_uri).parts))
    return re.sub(rf"\[([^]]+)]\({outside}[^)]*\)", r"\1", markdown)
