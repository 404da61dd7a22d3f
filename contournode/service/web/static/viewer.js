// Three views through one point of the scan, with the controls, the legend and the flags that move it.

import { askNode } from "./session.js";
import { View } from "./view.js";

const RETRY_MS = 2000;

const root = document.getElementById("viewer");
const choice = root.querySelector("[name=set]");
const control = (name) => root.querySelector(`[name=${name}]:checked`);
const middleOf = (items) => items[Math.floor(items.length / 2)];

function nearest(values, wanted) {
  return values.reduce((best, value, index) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best), 0);
}

async function askFor(path, fields = {}) {
  const query = new URLSearchParams({ edition: document.querySelector("main").dataset.edition, ...fields });
  return (await askNode(`/jobs/${root.dataset.job}/${path}?${query}`)).json();
}

// Never fails: it asks again by itself after a passing fault, and at the press of a button after any other.
async function fetchJson(path, fields) {
  const message = root.querySelector(".message");
  const [words, button] = message.children;
  for (;;) {
    try {
      const answer = await askFor(path, fields);
      message.hidden = true;
      root.ariaBusy = false;
      return answer;
    } catch (error) {
      [words.textContent, button.hidden, message.hidden] = [error.message, Boolean(error.isPassing), false];
      await new Promise((go) => (error.isPassing ? setTimeout(go, RETRY_MS) : button.addEventListener("click", go, { once: true })));
    }
  }
}

// A structure's place in a picture's paths is [side][number], where side is 0 for the node's set and 1 for a received one.
function structuresOf(layout, side) {
  const all = layout.structures.map((each, number) => ({ ...each, side, number, anchor_mm: middleOf(each.centres_mm) }));
  return all.filter((each) => each.anchor_mm);
}

function newRow(group, name) {
  const row = group.appendChild(document.getElementById("new-row").content.firstElementChild.cloneNode(true));
  [row.firstChild.ariaLabel, row.lastChild.textContent, group.hidden] = [`Draw ${name}`, name, false];
  return row;
}

class Viewer {
  chosen = null;
  fetch = fetchJson;
  received = { id: "", structures: [] };
  isOverlay = false;
  #automatic;
  #layout;
  #views;

  constructor(layout) {
    this.#layout = layout;
    this.#automatic = structuresOf(layout, 0);
    this.#views = Object.fromEntries(Object.entries(layout.planes).map(([name, plane]) => [name, new View(this, name, plane)]));
    for (const view of Object.values(this.#views)) view.index = Math.floor(view.plane.positions_mm.length / 2);
    const rows = [...document.querySelectorAll(".structure")];
    for (const structure of this.#automatic) {
      // The job log knows only the node's structures, but its set may hold the clinic's too.
      const row = rows.find((each) => each.dataset.name === structure.name);
      this.#connectRow(structure, row ?? newRow(document.getElementById("clinics-own"), structure.name));
    }
    for (const box of document.querySelectorAll(".legend summary input")) this.#connectGroup(box);
    for (const button of document.querySelectorAll("button[data-z]")) this.#connectFlag(button);
    root.querySelector("header").addEventListener("change", (event) => (event.target === choice ? this.#showChoice() : this.update()));
    document.addEventListener("click", ({ target }) => target.dataset.set && this.#overlay(target.dataset.set));
    const heart = this.#automatic.find((structure) => /heart/i.test(structure.name)) ?? this.#automatic[0];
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
  // A received set lies lowest, so that its dashes show only where it differs.
  get drawn() {
    const sets = [...(this.received.id && !this.isOverlay ? [] : this.#automatic), ...this.received.structures];
    const shown = control("contours") ? sets.filter((each) => each.box.checked) : [];
    return shown.reverse().sort((one, other) => (one === this.chosen) - (other === this.chosen));
  }

  // Every view but the one that was clicked in goes to the point.
  moveTo([x, y, z], still = null) {
    const { axial, coronal, sagittal } = this.#views;
    const indices = new Map([
      [axial, this.#sliceOf([x, y, z])],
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

  #sliceOf([x, y, z]) {
    return nearest(this.#layout.heights_mm, z - this.#riseMm(x, y));
  }

  // How far a tilted slice lies above its height at the origin.
  #riseMm(x, y) {
    return this.#layout.slopes[0] * x + this.#layout.slopes[1] * y;
  }

  #overlay(id) {
    choice.value = `${id} both`;
    root.scrollIntoView({ block: "nearest" });
    this.#showChoice();
  }

  // The key under the controls says what is drawn, and changes only together with it.
  async #showChoice() {
    const wanted = choice.value;
    const [id, both] = wanted.split(" ");
    let problem = "";
    if (id !== this.received.id) {
      const layout = id ? await askFor("layout", { set: id }).catch((error) => error) : { structures: [], not_drawn: [] };
      if (choice.value !== wanted) return;
      if (layout instanceof Error) [choice.value, problem] = ["", layout.message];
      this.#receive(problem ? "" : id, problem ? { structures: [], not_drawn: [] } : layout);
    }
    this.isOverlay = Boolean(both && !problem);
    const { notDrawn } = this.received;
    if (notDrawn?.length) problem = `Not drawn, since they do not lie on this CT's slices: ${notDrawn.join(", ")}.`;
    document.getElementById("drawn").textContent = choice.selectedOptions[0].dataset.key;
    document.getElementById("not-drawn").textContent = problem;
    document.querySelector(".legend").classList.toggle("received-only", Boolean(this.received.id) && !this.isOverlay);
    this.update();
  }

  #receive(id, layout) {
    const group = document.getElementById("received-rows");
    for (const row of group.querySelectorAll(".structure")) row.remove();
    [group.hidden, group.querySelector("input").checked] = [true, true];
    group.querySelector("bdi").textContent = choice.selectedOptions[0].dataset.label;
    this.received = { id, structures: structuresOf(layout, 1), notDrawn: layout.not_drawn };
    for (const structure of this.received.structures) this.#connectRow(structure, newRow(group, structure.name));
    group.parentElement.scrollTop = 0;
  }

  #connectRow(structure, row) {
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
    this.chosen?.row.classList.remove("chosen");
    this.chosen = structure;
    if (!structure) return;
    if (structure.side === 0 && this.received.id && !this.isOverlay) this.#overlay(this.received.id);
    structure.box.checked = root.querySelector("[name=contours]").checked = structure.row.closest("details").open = true;
    structure.row.classList.add("chosen");
    structure.row.scrollIntoView({ block: "nearest" });
  }

  // Each press shows the middle of the flag's next run of neighbouring slices.
  #connectFlag(button) {
    const { axial } = this.#views;
    const structure = this.#automatic.find((each) => each.name === button.dataset.structure);
    const centres = structure?.centres_mm ?? [];
    const held = centres.map((centre) => this.#sliceOf(centre));
    const heights = button.dataset.z.split(" ").filter(Boolean).map(Number);
    let slices = heights.map((z) => nearest(axial.plane.positions_mm, z));
    // A flag about pieces may point at a gap, or at a piece that was dropped. Any other must show its structure.
    if (structure && button.dataset.kind !== "pieces") slices = slices.map((slice) => held[nearest(held, slice)]);
    const runs = [];
    for (const slice of [...new Set(slices)].sort((one, other) => one - other)) {
      if (slice - runs.at(-1)?.at(-1) <= 1) runs.at(-1).push(slice);
      else runs.push([slice]);
    }
    let presses = 0;
    button.disabled = !runs.length && !structure;
    button.addEventListener("click", () => {
      this.#choose(structure);
      if (runs.length) {
        axial.index = middleOf(runs[presses++ % runs.length]);
        this.moveTo(centres[nearest(held, axial.index)] ?? this.pointMm, axial);
      } else {
        this.moveTo(structure.anchor_mm);
      }
      root.scrollIntoView({ block: "nearest" });
      axial.figure.focus({ preventScroll: true });
    });
  }
}

new Viewer(await fetchJson("layout"));
