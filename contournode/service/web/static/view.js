// One plane of the viewer. Its picture, outlines and caption change together, so they always belong to one slice.

const STEPS_BY_KEY = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10, Home: -Infinity, End: Infinity };
const WHEEL_PIXELS_A_SLICE = 40;
const REACH_PIXELS = 4;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class View {
  #viewer;
  #canvas;
  #slider;
  #names;
  #shown = null;
  #isLoading = false;
  #wheelPixels = 0;
  #toMm = new DOMMatrix();

  constructor(viewer, name, plane) {
    this.#viewer = viewer;
    this.name = name;
    this.plane = plane;
    this.figure = document.getElementById(name);
    this.#canvas = this.figure.querySelector("canvas");
    this.#slider = this.figure.querySelector("input");
    this.#names = this.figure.querySelector("figcaption span");
    this.#slider.max = plane.positions_mm.length - 1;
    this.#slider.addEventListener("input", () => viewer.update());
    this.#canvas.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    this.#canvas.addEventListener("click", (event) => this.#onClick(event));
    this.#canvas.addEventListener("mousemove", (event) => this.#nameOutlinesAt(event));
    this.figure.addEventListener("keydown", (event) => this.#onKey(event));
    new ResizeObserver(() => this.draw()).observe(this.#canvas);
  }

  get index() {
    return this.#slider.valueAsNumber;
  }

  set index(index) {
    this.#slider.value = clamp(index, 0, this.#slider.max);
  }

  get positionMm() {
    return this.plane.positions_mm[this.index];
  }

  get #wanted() {
    return [this.index, this.#viewer.preset, this.#viewer.received.id].join();
  }

  // Until a newly chosen set's paths have come, those in hand are another set's.
  get #outlines() {
    const { set, paths } = this.#shown;
    const inHand = this.#viewer.drawn.filter(({ side }) => side === 0 || set === this.#viewer.received.id);
    return inHand.map((structure) => [structure, paths[structure.side][structure.number]]);
  }

  // One request at a time: slices that are scrolled past while it is under way are never asked for.
  async load() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    this.figure.ariaBusy = true;
    try {
      while (this.#shown?.key !== this.#wanted) {
        const [key, index, set] = [this.#wanted, this.index, this.#viewer.received.id];
        const { png, paths } = await this.#viewer.fetch(`${this.name}/${index}`, { window: this.#viewer.preset, set });
        const image = await createImageBitmap(new Blob([Uint8Array.from(atob(png), (byte) => byte.charCodeAt(0))]));
        this.#shown?.image.close();
        this.#shown = { key, index, set, image, paths: paths.map((ofSet) => ofSet.map((path) => new Path2D(path))) };
        this.draw();
      }
    } finally {
      this.#isLoading = this.figure.ariaBusy = false;
    }
  }

  draw() {
    const canvas = this.#canvas;
    if (!this.#shown || !canvas.clientWidth) return;
    const { across, down, sign, through, positions_mm, box_mm: [left, top, width, height] } = this.plane;
    const { index, image } = this.#shown;
    const point = this.#viewer.pointMm;
    const [u, v] = [point[across], sign * point[down]];
    const scale = this.#viewer.zoom * Math.min(canvas.clientWidth / width, canvas.clientHeight / height);
    const centre = (wanted, start, size, pixels) => {
      const reach = Math.min(pixels / scale, size) / 2;
      return clamp(wanted, start + reach, start + size - reach);
    };
    const toPixels = new DOMMatrix()
      .translate(canvas.clientWidth / 2, canvas.clientHeight / 2)
      .scale(scale)
      .translate(-centre(u, left, width, canvas.clientWidth), -centre(v, top, height, canvas.clientHeight));
    this.#toMm = toPixels.inverse();

    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.setTransform(new DOMMatrix().scale(devicePixelRatio).multiply(toPixels));
    pen.drawImage(image, left, top, width, height);
    pen.lineJoin = pen.lineCap = "round";
    const stroke = (path, color, pixels) => {
      pen.strokeStyle = color;
      pen.lineWidth = pixels / scale;
      pen.stroke(path);
    };
    const [gap, arm] = [14 / scale, 12 / scale];
    const ticks = `M${u - gap} ${v}h${-arm}M${u + gap} ${v}h${arm}M${u} ${v - gap}v${-arm}M${u} ${v + gap}v${arm}`;
    stroke(new Path2D(ticks), "#000a", 3);
    stroke(new Path2D(ticks), "#fffc", 1);
    for (const [each, path] of this.#outlines) {
      const isDashed = each.side === 1 && this.#viewer.isOverlay;
      pen.setLineDash(isDashed ? [4 / scale, 4 / scale] : []);
      stroke(path, `rgb(${each.color})`, each === this.#viewer.chosen ? 3 : 1.6);
    }
    pen.setLineDash([]);
    this.#names.textContent = "";
    const place = `${"xyz"[through]} = ${positions_mm[index].toFixed(1)} mm`;
    this.figure.querySelector("output").value = `${place} · ${index + 1} of ${positions_mm.length}`;
  }

  #scroll(steps) {
    this.index += steps;
    this.#viewer.update();
  }

  // A mouse's notch is one slice. A touchpad's many small movements add up to one.
  #onWheel(event) {
    if (event.ctrlKey) return;
    event.preventDefault();
    this.#wheelPixels += event.deltaY * (event.deltaMode ? WHEEL_PIXELS_A_SLICE : 1);
    if (Math.abs(this.#wheelPixels) >= WHEEL_PIXELS_A_SLICE) {
      this.#scroll(-Math.sign(this.#wheelPixels));
      this.#wheelPixels = 0;
    }
  }

  #onKey(event) {
    if (event.key in STEPS_BY_KEY && !(event.altKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      this.#scroll(STEPS_BY_KEY[event.key]);
    }
  }

  // Forty colours cannot be told apart by a legend.
  #nameOutlinesAt({ offsetX, offsetY }) {
    if (!this.#shown) return;
    const pen = this.#canvas.getContext("2d");
    pen.lineWidth = 2 * REACH_PIXELS * this.#toMm.a;
    const here = this.#outlines.filter(([, path]) => pen.isPointInStroke(path, offsetX * devicePixelRatio, offsetY * devicePixelRatio));
    this.#names.textContent = here.map(([{ name, side }]) => (side ? `${name} (received)` : name)).reverse().join(", ");
  }

  #onClick(event) {
    const { x, y } = this.#toMm.transformPoint({ x: event.offsetX, y: event.offsetY });
    const point = this.#viewer.pointMm;
    point[this.plane.across] = x;
    point[this.plane.down] = this.plane.sign * y;
    this.#viewer.moveTo(point, this);
  }
}
