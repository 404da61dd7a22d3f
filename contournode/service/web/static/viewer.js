// Three views through one point of the scan, with the controls, the legend and the flags that move it.

import { askNode } from "./session.js";
import { View } from "./view.js";

const RETRY_MS = 2000;

const root = document.getElementById("viewer");
const control = (name) => root.querySelector(`[name=${name}]:checked`);
const middleOf = (items) => items[Math.floor(items.length / 2)];

function nearest(values, wanted) {
  return values.reduce((best, value, index) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best), 0);
}

// Never fails: it asks again by itself after a passing fault, and at the press of a button after any other.
async function fetchJson(path, fields = {}) {
  const query = new URLSearchParams({ edition: document.querySelector("main").dataset.edition, ...fields });
  const message = root.querySelector(".message");
  const [words, button] = message.children;
  for (;;) {
    try {
      const answer = await (await askNode(`/jobs/${root.dataset.job}/${path}?${query}`)).json();
      message.hidden = true;
      root.ariaBusy = false;
      return answer;
    } catch (error) {
      [words.textContent, button.hidden, message.hidden] = [error.message, Boolean(error.isPassing), false];
      await new Promise((go) => (error.isPassing ? setTimeout(go, RETRY_MS) : button.addEventListener("click", go, { once: true })));
    }
  }
}

// The job log knows only the node's structures, but a set may hold the clinic's too.
function newRow(name) {
  const group = document.getElementById("clinics-own");
  const row = group.appendChild(group.querySelector("template").content.firstElementChild.cloneNode(true));
  [row.firstChild.ariaLabel, row.lastChild.textContent, group.hidden] = [`Draw ${name}`, name, false];
  return row;
}

class Viewer {
  chosen = null;
  fetch = fetchJson;
  #layout;
  #views;

  constructor(layout) {
    this.#layout = layout;
    this.structures = layout.structures.map((each, number) => ({ ...each, number, anchor_mm: middleOf(each.centres_mm) }));
    this.#views = Object.fromEntries(Object.entries(layout.planes).map(([name, plane]) => [name, new View(this, name, plane)]));
    for (const view of Object.values(this.#views)) view.index = Math.floor(view.plane.positions_mm.length / 2);
    for (const structure of this.structures) this.#connectRow(structure);
    for (const box of document.querySelectorAll(".legend summary input")) this.#connectGroup(box);
    for (const button of document.querySelectorAll("button[data-z]")) this.#connectFlag(button);
    root.querySelector("header").addEventListener("change", () => this.update());
    const drawn = this.structures.filter((structure) => structure.anchor_mm);
    const heart = drawn.find((structure) => /heart/i.test(structure.name)) ?? drawn[0];
    if (heart) this.moveTo(heart.anchor_mm);
    else this.update();
  }

  get preset() {
    return control("window").value;
  }

  get zoom() {
    return Number(control("zoom").value);
  }

  get pointMm() {
    const [x, y] = [this.#views.sagittal.positionMm, this.#views.coronal.positionMm];
    return [x, y, this.#layout.heights_mm[this.#views.axial.index] + this.#riseMm(x, y)];
  }

  // From the bottom up. What is derived comes later in a set, and must not hide its source, as Lungs-GTV would the GTV.
  get drawn() {
    const shown = control("contours") ? this.structures.filter((each) => each.box?.checked) : [];
    return shown.reverse().sort((one, other) => (one === this.chosen) - (other === this.chosen));
  }

  // Every view but the one that was clicked in goes to the point.
  moveTo([x, y, z], still = null) {
    const { axial, coronal, sagittal } = this.#views;
    const indices = new Map([
      [axial, nearest(this.#layout.heights_mm, z - this.#riseMm(x, y))],
      [coronal, nearest(coronal.plane.positions_mm, y)],
      [sagittal, nearest(sagittal.plane.positions_mm, x)],
    ]);
    for (const [view, index] of indices) if (view !== still) view.index = index;
    this.update();
  }

  update() {
    for (const view of Object.values(this.#views)) {
      view.draw();
      view.load();
    }
  }

  // How far a tilted slice lies above its height at the origin.
  #riseMm(x, y) {
    return this.#layout.slopes[0] * x + this.#layout.slopes[1] * y;
  }

  #connectRow(structure) {
    if (!structure.anchor_mm) return;
    const row = [...document.querySelectorAll(".structure")].find((each) => each.dataset.name === structure.name) ?? newRow(structure.name);
    const [box, button] = row.children;
    Object.assign(structure, { row, box });
    row.style.setProperty("--color", `rgb(${structure.color})`);
    box.hidden = button.disabled = false;
    box.addEventListener("change", () => this.update());
    button.addEventListener("click", () => {
      this.#choose(structure);
      this.moveTo(structure.anchor_mm);
    });
  }

  #connectGroup(box) {
    box.addEventListener("change", () => {
      for (const each of box.closest("details").querySelectorAll(".structure > input")) each.checked = box.checked;
      this.update();
    });
  }

  #choose(structure) {
    this.chosen = structure;
    for (const each of this.structures) each.row?.classList.toggle("chosen", each === structure);
    if (!structure?.row) return;
    structure.box.checked = root.querySelector("[name=contours]").checked = structure.row.closest("details").open = true;
    structure.row.scrollIntoView({ block: "nearest" });
  }

  // Each press shows the middle of the flag's next run of neighbouring slices.
  #connectFlag(button) {
    const { axial } = this.#views;
    const heights = button.dataset.z.split(" ").filter(Boolean).map(Number);
    const slices = heights.map((z) => nearest(axial.plane.positions_mm, z)).sort((one, other) => one - other);
    const runs = [];
    for (const slice of slices) {
      if (slice - runs.at(-1)?.at(-1) <= 1) runs.at(-1).push(slice);
      else runs.push([slice]);
    }
    const structure = this.structures.find((each) => each.name === button.dataset.structure);
    let presses = 0;
    button.disabled = false;
    button.addEventListener("click", () => {
      this.#choose(structure);
      if (runs.length) {
        axial.index = middleOf(runs[presses++ % runs.length]);
        const centres = structure?.centres_mm ?? [];
        this.moveTo(centres[nearest(centres.map(([, , z]) => z), this.pointMm[2])] ?? this.pointMm, axial);
      } else {
        this.moveTo(structure.anchor_mm);
      }
      root.scrollIntoView({ block: "nearest" });
      axial.figure.focus({ preventScroll: true });
    });
  }
}

new Viewer(await fetchJson("layout"));
