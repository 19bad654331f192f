"""An mkdocs hook that turns `$$ ... $$` into MathML, so that the site needs no script for it."""

import re

from latex2mathml.converter import convert
from markdown import Extension
from markdown.preprocessors import Preprocessor

DISPLAYED = re.compile(r"^\$\$\n(.+?)\n\$\$$", re.DOTALL | re.MULTILINE)


class Formulas(Preprocessor):
    def run(self, lines):
        def stored(formula):
            mathml = convert(formula[1], display="block")
            # latex2mathml passes a command that it does not know through as text.
            if unknown := re.search(r"\\[A-Za-z]+", mathml):
                raise ValueError(f"{unknown[0]} cannot be rendered, in {formula[1]}")
            return self.md.htmlStash.store(f'<div class="formula">{mathml}</div>')

        return DISPLAYED.sub(stored, "\n".join(lines)).split("\n")


class FormulasExtension(Extension):
    def extendMarkdown(self, md):
        # After fenced code has been set aside, at 25.
        md.preprocessors.register(Formulas(md), "formulas", 24)


def on_config(config):
    config.markdown_extensions.append(FormulasExtension())
