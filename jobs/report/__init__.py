"""Shows a dataset's statistics: `text` on a terminal, `page` as one self-contained HTML file."""
