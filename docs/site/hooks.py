"""MkDocs hooks, which make the links that work on GitHub work on the site too.

A site holds only docs/. So each file or folder outside it that a page links to becomes a page as well.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
OUTSIDE = "repository/"
# A fenced block is matched only so that what looks like a link inside it is left alone.
BLOCK_OR_LINK = re.compile(r"(?P<fence>`{3,}).*?(?P=fence)|\]\((?P<path>[\w./-]+)(?=[#)])", re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs.setdefault("toc", {})["slugify"] = _anchor_as_on_github


def on_files(files: Files, config: MkDocsConfig) -> None:
    unread = list(files.documentation_pages())
    while unread:
        file = unread.pop()
        for match in BLOCK_OR_LINK.finditer(file.content_string):
            if match["path"] is None:
                continue
            target = _target(file, match["path"])
            if target.startswith("docs/") or files.get_file_from_path(_address(target)):
                continue
            if target.startswith("..") or not (ROOT / target).exists():
                raise PluginError(f"{file.src_uri} links to {target}, which is not in the repository")
            shown = File.generated(
                config, _address(target), content=_show(ROOT / target), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(shown)
            unread.append(shown)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def relink(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        address = _address(_target(page.file, match["path"]))
        return "](" + posixpath.relpath(address, posixpath.dirname(page.file.src_uri) or ".")

    return BLOCK_OR_LINK.sub(relink, markdown)


def _anchor_as_on_github(heading: str, separator: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", separator)


def _target(file: File, link: str) -> str:
    """The path in the repository that a link on this page means."""
    uri = file.src_uri
    source = uri.removeprefix(OUTSIDE) if uri.startswith(OUTSIDE) else f"docs/{uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _address(path: str) -> str:
    """Where a path of the repository is on the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{OUTSIDE}{path.removesuffix('.md')}.md"


def _show(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_file():
        return title + _listing(path)
    members = [own for own in sorted(path.iterdir()) if own.is_file() and not own.name.startswith(".")]
    return title + "".join(f"## `{own.name}`\n\n{_listing(own)}" for own in members)


def _listing(path: Path) -> str:
    text = path.read_text(encoding="utf-8", errors="replace")
    return f"`````{path.suffix.lstrip('.')}\n{text.rstrip()}\n`````\n\n"
