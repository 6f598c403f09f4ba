"""Sphinx's settings for `make docs`. Its source folder is the repository's root."""

import re

from docutils import nodes
from latex2mathml import converter
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

project = "rolling_regret"
include_patterns = ["*.md", "docs/**", "experiments/README.md", "benchmarks/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_external_toc"]
external_toc_path = "docs/toc.yml"

# The pages write their links and mathematics as the repository's viewer reads them.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
myst_update_mathjax = False

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # The aliases of JAX and optax expand to several lines each.
highlight_language = "text"
napoleon_use_ivar = True
maximum_signature_line_length = 88

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # Summaries need fetch(), which a page on disk may not use.
html_math_renderer = "mathml"  # Browsers draw it themselves, so no script or font is fetched.

_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises):$")


def _write_inline_math(writer: HTML5Translator, node: nodes.math) -> None:
    writer.body.append(converter.convert(node.astext()))
    raise nodes.SkipNode


def _write_math_block(writer: HTML5Translator, node: nodes.math_block) -> None:
    formula = converter.convert(node.astext(), display="block")
    writer.body.append(f'<div class="math-wrapper" style="padding: 0.5em 0">{formula}</div>')
    raise nodes.SkipNode


def _keep_formulas_verbatim(
    _app: Sphinx, _kind: str, _name: str, _object: object, _options: object, lines: list[str]
) -> None:
    """Marks a docstring's indented formulas as literal blocks, which keep their layout."""
    marked = []
    paragraph = ""  # The latest line that was not indented.
    for line in lines:
        if line.startswith(" ") and paragraph and not _SECTION.match(paragraph):
            if not paragraph.endswith("::"):
                marked += ["", "::", ""]
            paragraph = ""
        elif line.startswith(">>>"):
            paragraph = "::"  # An example's own indentation needs no mark.
        elif line and not line.startswith(" ") and not (paragraph == "::" and marked[-1]):
            paragraph = line
        marked.append(line)
    lines[:] = marked


def setup(app: Sphinx) -> None:
    """Adds the renderer of mathematics, and the step that runs before Napoleon's."""
    app.add_html_math_renderer("mathml", (_write_inline_math, None), (_write_math_block, None))
    app.connect("autodoc-process-docstring", _keep_formulas_verbatim, priority=400)
