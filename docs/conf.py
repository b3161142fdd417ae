"""Builds the manual: sphinx-build -W docs build/site"""

from dropmessage_kernels import __version__

project, release = "dropmessage-kernels", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints, autodoc_member_order = "none", "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
