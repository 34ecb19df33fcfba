"""The manual's pages, by their paths in the checkout."""

import re

from tests.store.host import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def examples(page):
    """(language, text) of each block that runs. One marked `bash` needs a GPU, a server or the network."""
    text = "" if page.startswith("docs/design/") else PAGES[page]  # the kernels' notes only quote code
    return re.findall(r"^```(python|sh|toml|dockerfile)\n(.*?)^```", text, re.M | re.S)
