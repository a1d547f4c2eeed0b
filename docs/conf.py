import downhill

project = "downhill"
release = downhill.__version__
copyright = "The downhill contributors"

extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
html_theme = "furo"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "code"
napoleon_use_ivar = True

doctest_global_setup = """
import os, tempfile
_home, _scratch = os.getcwd(), tempfile.TemporaryDirectory()
os.chdir(_scratch.name)
"""
doctest_global_cleanup = """
os.chdir(_home)
_scratch.cleanup()
"""


def _without_repeated_signature(app, what, name, obj, options, signature, annotation):
    if what == "class" and downhill.Optimizer in obj.__mro__[1:]:
        return "", None


def setup(app):
    app.connect("autodoc-process-signature", _without_repeated_signature)
