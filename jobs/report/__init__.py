"""Shows a dataset's statistics to people.

`text` formats them for a terminal, and `page` as one self-contained HTML file. `phrases` holds the
wording that both use. `charts` draws the page's charts, and `markup` escapes its text.
"""
