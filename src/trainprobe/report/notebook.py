"""A report as a notebook shows it. It has no script, and reads on light and dark pages."""

from html import escape

_COLOURS = {0: "#1a7f4b", 1: "#c92a2a", 3: "#9a6700"}  # by exit code


def notebook_html(report: str, exit_code: int) -> str:
    first, _, rest = report.partition("\n")
    (status, _, title), colour = first.partition("  "), _COLOURS[exit_code]
    # The classes keep Jupyter from reading a `$` in a source line as the start of a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" '
        f'style="border-left:4px solid {colour};padding:6px 12px;font-family:sans-serif">'
        f'<b style="background:{colour};color:#fff;padding:2px 8px;border-radius:4px">'
        f"{escape(status)}</b> <b>{escape(title)}</b>"
        f'<pre style="margin:8px 0 0;white-space:pre-wrap">{escape(rest)}</pre></div>'
    )
