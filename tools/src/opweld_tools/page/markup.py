"""Builds HTML in which every `str` is escaped, so that no name from a model can become markup."""

import html


class Html(str):
    """Markup that is already escaped."""


def make_tag(name: str, /, *children: object, **attributes: object) -> Html:
    """A trailing underscore is dropped from an attribute's name, as in `class_`, and so is an empty attribute."""
    attribute_text = "".join(
        f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items() if value != ""
    )
    content = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{attribute_text}>{content}</{name}>")


def make_bar(fraction: float) -> Html:
    return make_tag("span", make_tag("i", style=f"width:{min(fraction, 1):.1%}"), class_="bar")
