"""Charts as SVG. A chart is a gutter of row names, and a plot whose x is a share of its width.

So a plot stretches to any screen or zoom while its text keeps its size. Names only ever become
the text of an element, which ElementTree escapes.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

GUTTER = 124
PLOT = 820
"""The width in pixels for which labels are chosen. The page's script chooses them again."""
GRAIN = 10_000
"""The units of x across a plot, for paths."""


class Colour(NamedTuple):
    light: str
    dark: str
    ink: str = "#10161d"


COLOURS = {  # after the palettes of Okabe and Ito, and of Paul Tol
    "forward": Colour("#8fcbee", "#8fcbee"),
    "recompute": Colour("#cfe6f5", "#d5e9f7"),
    "backward": Colour("#1f72b0", "#2b78b5", "#fff"),
    "update": Colour("#332288", "#6a5bc7", "#fff"),
    "outside": Colour("#d9dde2", "#a9b1bb"),
    "gather": Colour("#e69f00", "#e69f00"),
    "reduce": Colour("#1fab86", "#1fab86"),
    "optimizer": Colour("#999933", "#999933"),
    "read": Colour("#dd9cc0", "#dd9cc0"),
    "write": Colour("#882255", "#a83a72", "#fff"),
    "copy": Colour("#f0e442", "#f0e442"),
    "vote": Colour("#6b7480", "#6b7480", "#fff"),
    "late": Colour("#c44a00", "#cc5200", "#fff"),
    "m-weights": Colour("#1f72b0", "#2b78b5", "#fff"),
    "m-gradients": Colour("#1fab86", "#1fab86"),
    "m-optimizer": Colour("#332288", "#6a5bc7", "#fff"),
    "m-gathered": Colour("#e69f00", "#e69f00"),
    "m-buffers": Colour("#882255", "#a83a72", "#fff"),
    "m-idle": Colour("#d9dde2", "#59626d"),
    "m-activations": Colour("#8fcbee", "#8fcbee"),
    "phase": Colour("#e6eaee", "#39434f", "var(--ink, #10161d)"),
}


def palette(dark: bool) -> str:
    return "".join(
        f".{name}{{--c:{colour.dark if dark else colour.light};--on:{colour.ink}}}"
        for name, colour in COLOURS.items()
    )


class Chart:
    def __init__(self, description: str, span: float) -> None:
        """`span` is the value at the right edge."""
        self.description, self.span = description, span or 1.0
        self.gutter, self.plot = Element("g"), Element("g")
        self.y = 0.0
        """Where the next row goes."""
        self.legend: dict[str, str] = {}

    def x(self, value: float) -> str:
        return f"{round(100 * value / self.span, 3):g}%"

    def grain(self, value: float) -> int:
        return round(GRAIN * value / self.span)

    def name_row(self, name: str, height: float, style: str = "row") -> None:
        shown = _shortened(name, GUTTER - 10)
        at = self.y + height / 2 + 4
        text = add(self.gutter, "text", shown, x=GUTTER - 8, y=at, class_=style)
        if shown != name:
            add(text, "title", name)

    def heading(self, name: str, remark: str = "") -> None:
        self.name_row(name, 20, "row strong")
        if remark:
            add(self.plot, "text", remark, x=0, y=self.y + 14, class_="remark")
        self.y += 21

    def band(self, height: float, until: float | None = None) -> None:
        width = self.x(self.span if until is None else until)
        add(self.plot, "rect", y=self.y, width=width, height=height, class_="band")

    def bar(
        self, start: float, end: float, height: float, style: str, tip: str, label: str = ""
    ) -> Element:
        """A label is left out where the bar has no room for it even when zoomed."""
        place = {"x": self.x(start), "y": self.y, "width": self.x(end - start), "height": height}
        room = PLOT * (end - start) / self.span
        if not label or room < 2:
            mark = add(self.plot, "rect", class_=f"mark {style}", **place)
        else:
            mark = add(self.plot, "svg", class_=style, **place)
            add(mark, "rect", width="100%", height="100%", class_="mark")
            _add_label(mark, label, room, height)
        add(mark, "title", tip)
        return mark

    def stretched(self, height: float) -> Element:
        """A place for paths, whose x is in `GRAIN` and whose y is in pixels."""
        box = {"viewBox": f"0 0 {GRAIN} {height:g}", "preserveAspectRatio": "none"}
        return add(self.plot, "svg", y=self.y, width="100%", height=height, **box)

    def axis(self, title: str, write: Callable[[float], str]) -> None:
        self.y += 4
        add(self.plot, "line", x2="100%", y1=self.y, y2=self.y, class_="axis")
        group = add(self.plot, "g", class_="ticks", transform=f"translate(0 {self.y:g})")
        for value in ticks(self.span, 8):
            add(group, "line", x1=self.x(value), x2=self.x(value), y2=4, class_="axis")
            if value < 0.97 * self.span:
                style = "tick" if value else "tick first"
                add(group, "text", write(value), x=self.x(value), y=16, class_=style)
        self.y += 3
        self.name_row(title, 18, "row faint")
        self.y += 20

    def time_axis(self) -> None:
        factor, unit = (1, "s") if self.span >= 5 else (1e3, "ms")
        self.axis("time", lambda seconds: f"{seconds * factor:g} {unit}")

    def markup(self, part: str) -> str:
        return tostring(getattr(self, part), encoding="unicode")


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: Any) -> Element:
    written = {
        key.rstrip("_"): f"{round(value, 1):g}" if isinstance(value, float) else str(value)
        for key, value in attributes.items()
    }
    element = SubElement(parent, tag, written)
    element.text = text
    return element


def joint_legend(charts: Sequence[Chart]) -> dict[str, str]:
    legend = {style: name for chart in charts for style, name in chart.legend.items()}
    return {style: legend[style] for style in COLOURS if style in legend} | legend


def _add_label(mark: Element, label: str, room: float, height: float) -> None:
    """Where "blocks.3" does not fit, "3" may."""
    number = re.search(r"\b\d+$", label)
    choices = [label, number[0]] if number else [label]
    fitting = next((one for one in choices if text_width(one) + 3 < room), None)
    style = "label" if fitting else "label tight"
    text = add(mark, "text", fitting or label, x="50%", y=height / 2 + 3.5, class_=style)
    if fitting not in (None, label):
        text.set("data-whole", label)


def ticks(span: float, most: int) -> Iterator[float]:
    """Round values from 0 up to `span`."""
    power = 10 ** math.floor(math.log10(span / most))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= most)
    return (gap * index for index in range(int(span / gap) + 1))


def text_width(text: str) -> float:
    """A guess in pixels, since only the viewer knows the font."""
    return sum(11 if unicodedata.east_asian_width(letter) in "WF" else 5.6 for letter in text)


def brief(name: str) -> str:
    """The end of a module's path: "h.3" for "transformer.h.3"."""
    if " .. " in name:
        return "..".join(map(brief, name.split(" .. ")))
    parts = name.split(".")
    telling = (at for at, part in enumerate(parts) if not re.fullmatch(r"\d+|weight|bias", part))
    return ".".join(parts[max(telling, default=0) :])


def spread(count: int, most: int) -> Sequence[int]:
    """All of so many, or else the first ones and the last."""
    return range(count) if count <= most else [*range(most - 1), count - 1]


def _shortened(name: str, room: float) -> str:
    if text_width(name) * 1.05 <= room:
        return name
    name = name[-int(room) :]
    while text_width(name) * 1.15 > room - 10:
        name = name[1:]
    return f"…{name}"
