"""Sphinx configuration. Build with `sphinx-build -W docs site`."""

import re
import textwrap
from importlib.metadata import version as get_version
from typing import Any

project = "gsgd-optax"
release = get_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "sphinx_book_theme"
html_title = f"{project} {release}"
default_role = "code"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_default_options = {"members": True}
napoleon_use_ivar = True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3


def convert_math(*arguments: Any) -> None:
    """Rewrite a docstring's `$...$` and `$$...$$`, which read well in `help`, as Sphinx math."""
    lines = arguments[-1]
    text = re.sub(
        r"\$\$(.+?)\$\$",
        lambda match: ".. math::\n\n" + textwrap.indent(" ".join(match[1].split()), "   "),
        "\n".join(lines),
        flags=re.DOTALL,
    )
    lines[:] = re.sub(r"\$([^$]+)\$", r"\\ :math:`\1`\\ ", text).splitlines()


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", convert_math)
