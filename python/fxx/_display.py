"""How notebooks show an object. The viewer registers the classes that it can draw."""

import functools
import html


@functools.singledispatch
def notebook_html(subject: object) -> str:
    return f"<pre>{html.escape(str(subject))}</pre>"
