"""Adapt matplotlib's SVG output to the report.

matplotlib's SVG has no tooltips, and styles each element with a `style` attribute, which the page's
content-security policy forbids. So the output is parsed and written again as a flat list of
elements, in which:

- each distinct `style` attribute has become a CSS class, which also makes the file much smaller;
- an artist's `url`, the only thing that matplotlib passes through for each bar, has become the
  classes and the tooltip that `attributes` encoded in it.

Names from a trace only ever become text or attribute values, which ElementTree escapes.
"""

import io
import json
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, fromstring

from matplotlib.figure import Figure

Styles = dict[str, str]
"""The name of the CSS class for each `style` attribute that has been seen."""

_HREF = "{http://www.w3.org/1999/xlink}href"


def attributes(classes: str, **others: str) -> str:
    """Encode an element's attributes as an artist's `url`. `title` becomes its tooltip."""
    return json.dumps({"class": classes, **others})


def render(figure: Figure, styles: Styles) -> list[Element]:
    """Return the figure's paths and texts in drawing order, and add their styles to `styles`."""
    figure.savefig(file := io.BytesIO(), format="svg", facecolor="none")
    return list(_flatten(fromstring(file.getvalue()), {}, styles))


def style_sheet(styles: Styles) -> str:
    return "".join(f".{name}{{{style}}}" for style, name in styles.items())


def split_for_page(
    elements: list[Element], left: float, width: float, height: float
) -> tuple[Element, Element]:
    """Split a chart into the names left of its axes, and a plot that stretches to any width.

    The plot's paths are scaled horizontally, and its texts are placed by percentage. So the text
    keeps its size on any screen and at any zoom. The axes span `width` pixels from `left`.
    """
    gutter, plot = Element("g"), Element("g")
    box = f"{left} 0 {width} {height:g}"
    paths = SubElement(plot, "svg", viewBox=box, preserveAspectRatio="none")
    for element in elements:
        if element.tag == "path":
            paths.append(element)
        elif (x := float(element.attrib["x"]) - left) < -1:
            gutter.append(element)
        else:
            element.set("x", f"{round(100 * x / width, 3):g}%")
            plot.append(element)
    return gutter, plot


def _flatten(group: Element, given: dict[str, str], styles: Styles) -> Iterator[Element]:
    for child in group:
        tag = child.tag.rpartition("}")[2]
        if tag in ("g", "a"):
            yield from _flatten(child, given | json.loads(child.get(_HREF, "{}")), styles)
        elif tag in ("path", "text") and child.get("style") != "fill: none":
            place = {key: _compact(child.attrib[key]) for key in "dxy" if key in child.attrib}
            style = styles.setdefault(child.get("style", ""), f"s{len(styles)}")
            classes = f"{given.get('class', '')} {style}".lstrip()
            element = Element(tag, given | place | {"class": classes})
            element.text = child.text
            if tip := element.attrib.pop("title", ""):
                SubElement(element, "title").text = tip
            yield element


def _compact(coordinates: str) -> str:
    """Round to a hundredth of a pixel, and drop the white space around a path's commands."""
    rounded = re.sub(r"-?\d+\.\d+", lambda number: f"{round(float(number[0]), 2):g}", coordinates)
    return re.sub(r"\s*([A-Za-z])\s*", r"\1", rounded).strip()
