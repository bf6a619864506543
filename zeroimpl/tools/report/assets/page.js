"use strict";
// matplotlib has drawn the charts, and the page can be read without this script. It adds zoom,
// tooltips that also work by touch, and the choice of a step and a rank. To zoom, it only widens
// a plot inside its scroller: see `split_for_page` in svg.py.

const MAX_ZOOM = 256;
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const shown = (selector) => all(selector).filter((element) => element.getClientRects().length);
const scrollers = () => shown(".zooms .scroller");
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = '10.5px Helvetica, Arial, "Liberation Sans", sans-serif';
let zoom = 1;

function addShape(parent, tag, attributes) {
  const shape = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  return shape;
}

// Show each bar's whole label, its trailing number, or nothing, whichever fits at this width.
function fitLabels(plot, width) {
  for (const label of all(".label", plot)) {
    const { whole, room } = label.dataset;
    const choices = [whole, ...(whole.match(/\b\d+$/) ?? [])];
    const fitting = choices.find((text) => ruler.measureText(text).width + 3 < room * width);
    label.textContent = fitting ?? whole;
    label.classList.toggle("tight", fitting === undefined);
  }
}

// A zoom moves the chart's own ticks out of view, so write the time every 100 pixels or more.
function addZoomTicks(plot, width) {
  const span = Number(plot.dataset.span);
  const least = (span * 100) / width;
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const [factor, unit] = span >= 5 ? [1, "s"] : [1e3, "ms"];
  const group = addShape(plot, "g", { class: "zoom-ticks" });
  for (let time = 0; time < span; time += gap) {
    const place = { x: `${(100 * time) / span}%`, y: plot.height.baseVal.value - 14, dx: -1 };
    addShape(group, "text", place).textContent = `| ${+(time * factor).toPrecision(8)} ${unit}`;
  }
}

function refit() {
  for (const old of all(".zoom-ticks")) old.remove();
  const widths = shown(".plot").map((plot) => [plot, plot.getBoundingClientRect().width]);
  for (const [plot, width] of widths) {
    fitLabels(plot, width);
    if (plot.closest(".zoomed")) addZoomTicks(plot, width);
  }
}

function middle() {
  const [first] = scrollers();
  return (first.scrollLeft + first.clientWidth / 2) / first.scrollWidth;
}

function show(wanted, centre) {
  zoom = Math.min(Math.max(wanted, 1), MAX_ZOOM);
  for (const section of all(".zooms")) {
    section.style.setProperty("--zoom", zoom);
    section.classList.toggle("zoomed", zoom > 1);
  }
  for (const key of ["step", "rank"].filter(byId)) {
    for (const panel of all(`[data-${key}]`)) panel.hidden = panel.dataset[key] !== byId(key).value;
  }
  for (const one of scrollers()) one.scrollLeft = centre * one.scrollWidth - one.clientWidth / 2;
  byId("zoom-out").disabled = byId("zoom-fit").disabled = zoom === 1;
  byId("zoom-in").disabled = zoom === MAX_ZOOM;
  refit();
}

function showStall(link) {
  const { to, side, start, seconds } = link.dataset;
  if (byId("step")) byId("step").value = to;
  const plots = all(`#timeline [data-step="${to}"][data-side="${side}"] .plot`);
  const [x, width] = [start, seconds].map((value) => value / plots[0].dataset.span);
  for (const old of all(".spot")) old.remove();
  const place = { x: `${100 * x}%`, width: `${100 * width}%`, y: 1, class: "spot" };
  for (const plot of plots) addShape(plot, "rect", { ...place, height: plot.height.baseVal.value - 28 });
  show(0.2 / width, x + width / 2);
}

function showTip(event) {
  const tip = byId("tip");
  const mark = event.target.closest?.("[data-tip]");
  tip.hidden = !mark;
  if (!mark) return;
  tip.textContent = mark.dataset.tip;
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function followScroll({ target }) {
  byId("tip").hidden = true;
  if (!target.matches?.(".zooms .scroller")) return;
  for (const other of scrollers()) {
    if (Math.abs(other.scrollLeft - target.scrollLeft) > 1) other.scrollLeft = target.scrollLeft;
  }
}

for (const title of all(".chart title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}
for (const controls of all(".controls")) controls.hidden = false;
for (const select of all("select")) select.onchange = () => show(zoom, middle());
for (const link of all("a[data-to]")) link.onclick = () => showStall(link);
byId("zoom-in").onclick = () => show(zoom * 2, middle());
byId("zoom-out").onclick = () => show(zoom / 2, middle());
byId("zoom-fit").onclick = () => show(1, 0);
addEventListener("pointermove", showTip);
addEventListener("pointerdown", showTip);
addEventListener("scroll", followScroll, true);
addEventListener("toggle", refit, true);
addEventListener("resize", refit);
show(1, 0);
