// <dvh-plot curves="JSON">: cumulative DVHs that can be picked and read. It draws in a shadow root, which a page that
// refreshes itself leaves alone. Names are only ever set as text.
"use strict";
(() => {
  const MARGIN = { left: 46, right: 14, top: 10, bottom: 42 };
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(`
    :host { display: block; }
    .whole { display: flex; flex-wrap: wrap; gap: 8px 16px; align-items: flex-start; }
    .plot { flex: 999 1 420px; min-width: 0; }
    svg { display: block; width: 100%; background: white; border-radius: 4px; touch-action: pan-y; cursor: crosshair;
      font-size: 12px; fill: #1c2128; }
    .side { flex: 1 1 290px; min-width: 0; }
    .tools { display: flex; flex-wrap: wrap; gap: 6px; align-items: center; margin-bottom: 6px; }
    button, input { font: inherit; }
    input[type=number] { width: 5em; }
    .list { max-height: var(--height); overflow-y: auto; }
    .list label { display: flex; gap: 6px; align-items: center; padding: 2px 4px; border-radius: 3px; cursor: pointer; }
    .list label.near { background: rgb(128 128 128 / 22%); }
    .swatch { flex: none; width: 18px; border-top: 3px solid; }
    .name { flex: 1; overflow-wrap: anywhere; }
    .reading { white-space: nowrap; font-variant-numeric: tabular-nums; }
    .tip { paint-order: stroke; stroke: white; stroke-width: 4px; font-weight: 600; font-size: 13px; }
    @media print {
      .whole { display: block; }
      .tools, input, .reading, .cursor, .list label:not(:has(:checked)) { display: none !important; }
      .list { max-height: none; display: flex; flex-wrap: wrap; column-gap: 10px; }
      svg { max-height: 75mm; }
    }`);

  function add(parent, tag, attributes = {}, text = "") {
    const isDrawing = tag === "svg" || parent instanceof SVGElement;
    const node = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
    return parent.appendChild(node);
  }

  function roundStep(span, steps) {
    const power = 10 ** Math.floor(Math.log10(span / steps));
    return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step * steps >= span);
  }

  customElements.define("dvh-plot", class extends HTMLElement {
    static observedAttributes = ["curves"];
    chosen = new Map(); // by name, so that a choice outlives a new table
    gy = null;

    constructor() {
      super();
      this.attachShadow({ mode: "open" }).adoptedStyleSheets = [sheet];
      new ResizeObserver(() => this.svg && this.svg.clientWidth !== this.width && requestAnimationFrame(() => this.draw()))
        .observe(this);
    }

    attributeChangedCallback(_, before, now) {
      if (now && now !== before) this.build(JSON.parse(now));
    }

    build(curves) {
      this.curves = curves;
      this.shadowRoot.replaceChildren();
      const whole = add(this.shadowRoot, "div", { class: "whole" });
      this.svg = add(add(whole, "div", { class: "plot" }), "svg", { role: "img", "aria-label": "Dose-volume histograms" });
      const side = add(whole, "div", { class: "side" });
      const tools = add(side, "div", { class: "tools" });
      for (const [words, isShown] of [["All", true], ["None", false]]) {
        add(tools, "button", { type: "button", part: "control" }, words).onclick = () => this.choose(curves.lines, isShown);
      }
      const at = add(tools, "label", {}, "Read at ");
      this.dose = add(at, "input", { type: "number", min: 0, step: "any", part: "control" });
      at.append(" Gy");
      this.dose.oninput = () => this.read(this.dose.value === "" ? null : Math.max(0, this.dose.valueAsNumber), null);
      this.list = add(side, "div", { class: "list" });
      const isShown = (line) => this.chosen.get(line.name) ?? line.is_shown;
      for (const line of [...curves.lines].sort((one, other) => isShown(other) - isShown(one))) {
        line.row = add(this.list, "label");
        line.box = add(line.row, "input", { type: "checkbox" });
        line.box.checked = isShown(line);
        line.box.onchange = () => this.choose([line], line.box.checked);
        const swatch = add(line.row, "span", { class: "swatch" });
        Object.assign(swatch.style, { color: line.color, borderTopStyle: line.is_partial ? "dashed" : "solid" });
        add(line.row, "span", { class: "name" }, line.name + (line.is_partial ? "*" : ""));
        line.reading = add(line.row, "span", { class: "reading" });
        line.row.onpointerenter = () => this.read(this.gy, line);
        line.row.onpointerleave = () => this.read(this.gy, null);
      }
      this.svg.onpointermove = this.svg.onpointerdown = (event) => this.point(event);
      this.svg.onpointerleave = (event) => event.pointerType === "mouse" && this.read(this.gy, null);
      this.draw();
    }

    choose(lines, isShown) {
      for (const line of lines) this.chosen.set(line.name, (line.box.checked = isShown));
      this.draw();
    }

    percentAt(line, gy) {
      const place = gy / this.curves.step_gy, low = Math.floor(place);
      return (line.percent[low] ?? 0) * (1 - place + low) + (line.percent[low + 1] ?? 0) * (place - low);
    }

    draw() {
      const { svg, curves } = this;
      const width = (this.width = svg.clientWidth) || 640, height = Math.round(Math.min(Math.max(width * 0.55, 260), 480));
      const tick = roundStep(curves.most_gy, Math.min(12, width / 55)), last = Math.ceil(curves.most_gy / tick);
      const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
      this.mostGy = last * tick;
      this.x = (gy) => MARGIN.left + ((right - MARGIN.left) * gy) / this.mostGy;
      this.y = (percent) => bottom - ((bottom - MARGIN.top) * percent) / 100;
      this.list.style.setProperty("--height", `${height - 34}px`);
      svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
      svg.replaceChildren();
      for (let number = 0; number <= last; number++) {
        const x = this.x(number * tick);
        add(svg, "path", { d: `M${x} ${MARGIN.top}V${bottom}`, stroke: "#e3e6ea" });
        add(svg, "text", { x, y: bottom + 16, "text-anchor": "middle" }, +(number * tick).toPrecision(6));
      }
      for (let percent = 0; percent <= 100; percent += 20) {
        add(svg, "path", { d: `M${MARGIN.left} ${this.y(percent)}H${right}`, stroke: "#e3e6ea" });
        add(svg, "text", { x: MARGIN.left - 6, y: this.y(percent) + 4, "text-anchor": "end" }, percent);
      }
      add(svg, "text", { x: (MARGIN.left + right) / 2, y: height - 7, "text-anchor": "middle" }, `${curves.title}, Gy`);
      add(svg, "text", { transform: "rotate(-90)", x: -bottom / 2, y: 14, "text-anchor": "middle" }, "Volume, %");
      this.shown = curves.lines.filter((line) => line.box.checked);
      for (const line of this.shown) {
        const points = line.percent.map((percent, at) => `${this.x(at * curves.step_gy)},${this.y(percent)}`).join(" ");
        const dashes = line.is_partial ? "5 3" : "none";
        line.curve = add(svg, "polyline", { points, fill: "none", stroke: line.color, "stroke-dasharray": dashes });
      }
      this.cursor = add(svg, "g", { class: "cursor" });
      this.read(this.gy, null);
    }

    point(event) {
      const box = this.svg.getBoundingClientRect(), step = this.curves.step_gy;
      const share = (event.clientX - box.left - this.x(0)) / (this.x(this.mostGy) - this.x(0));
      const gy = +(Math.round((Math.min(Math.max(share, 0), 1) * this.mostGy) / step) * step).toPrecision(6);
      const away = (line) => Math.abs(this.y(this.percentAt(line, gy)) - (event.clientY - box.top));
      this.dose.value = gy;
      this.read(gy, [...this.shown].sort((one, other) => away(one) - away(other))[0] ?? null);
    }

    read(gy, near) {
      this.gy = gy;
      const words = (line) => {
        const percent = this.percentAt(line, gy), ml = (percent * line.ml) / 100;
        return `${percent.toFixed(1)}%, ${ml.toFixed(ml < 10 ? 2 : 0)} ml`;
      };
      for (const line of this.curves.lines) {
        line.reading.textContent = gy === null || !line.box.checked ? "" : words(line);
        line.row.classList.toggle("near", line === near);
      }
      for (const line of this.shown) line.curve.setAttribute("stroke-width", line === near ? 3.5 : 1.8);
      this.cursor.replaceChildren();
      if (gy === null || gy > this.mostGy) return;
      const x = this.x(gy), isLeft = gy < this.mostGy / 2;
      add(this.cursor, "path", { d: `M${x} ${this.y(100)}V${this.y(0)}`, stroke: "#5b6470" });
      if (!this.shown.includes(near)) return;
      const y = this.y(this.percentAt(near, gy));
      add(this.cursor, "circle", { cx: x, cy: y, r: 4, fill: near.color });
      [near.name, `${gy} Gy: ${words(near)}`].forEach((text, row) => {
        const place = { x: x + (isLeft ? 9 : -9), y: Math.max(y - 24, 24) + 16 * row };
        add(this.cursor, "text", { class: "tip", ...place, "text-anchor": isLeft ? "start" : "end" }, text);
      });
    }
  });
})();
