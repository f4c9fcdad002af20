// The dialog in which one draws a zone or a line on a live picture. All that comes of it is text to copy.

import { find, setText } from "./dom.js";
import { REGION_COLOURS, drawDot, drawRegion, stroke } from "./overlay.js";
import { Stage } from "./stage.js";
import { MOST_POINTS, toToml, whatIsMissing } from "./toml.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
/** How near to a point, in CSS pixels, a press takes hold of it. */
const REACH = 16;
/** A point this near to the picture's edge, as a fraction, is put on it. */
const SNAP = 0.015;
const RULES = {
  zones: "Draw it on the ground: an object is in a zone when the middle of its box's bottom edge is.",
  lines: "Draw it at the height of the objects' middles: one crosses when its box's centre passes between the ends.",
};

const inPicture = (fraction) => Math.round(1000 * Math.min(1, Math.max(0, fraction))) / 1000;

export class Editor {
  #dialog = find("#editor");
  #stage = new Stage(find("#editor .stage"));
  #name = find("#editor-name");
  #toml = find("#editor-toml");
  #camera = null;
  #points = [];
  /** The index of the point that is being dragged. */
  #held = null;
  #cross = [0.5, 0.5];
  #usesKeys = false;
  #onToggle;

  constructor(onToggle) {
    this.#onToggle = onToggle;
    this.#stage.decorate = (sheet) => this.#draw(sheet);
    const { canvas } = this.#stage;
    canvas.onpointerdown = (event) => this.#press(event);
    canvas.onpointermove = (event) => this.#drag(event);
    canvas.onlostpointercapture = () => (this.#held = null);
    canvas.onkeydown = (event) => this.#type(event);
    canvas.onfocus = canvas.onblur = () => {
      this.#usesKeys = canvas.matches(":focus-visible");
      this.#stage.paint();
    };
    this.#name.oninput = () => this.#setPoints(this.#points);
    find("#editor .choice").onchange = () => this.#setPoints([]);
    find("#editor-undo").onclick = () => this.#setPoints(this.#points.slice(0, -1));
    find("#editor-clear").onclick = () => this.#setPoints([]);
    find("#editor-copy").onclick = () => this.#copy();
    this.#dialog.onclose = () => {
      this.#camera = null;
      this.#stage.clear();
      onToggle();
    };
  }

  /** Of the camera that it is open for. */
  get cameraName() {
    return this.#camera?.name;
  }

  open(camera, picture, jpeg) {
    this.update(camera);
    setText(find("#editor-title"), `Draw on ${camera.name}`);
    this.#name.value = "";
    this.#setPoints([]);
    this.#dialog.showModal();
    this.show(picture, jpeg);
    this.#onToggle();
  }

  update(camera) {
    if (camera) this.#camera = this.#stage.regions = camera;
    else this.#dialog.close();
  }

  async show(picture, jpeg) {
    if (picture.camera === this.cameraName) await this.#stage.show({}, jpeg);
  }

  get #kind() {
    return find("#editor .choice :checked").value;
  }

  #press(event) {
    if (event.button !== 0 || !event.isPrimary) return;
    const { canvas } = this.#stage;
    const [x, y] = this.#pointAt(event);
    const isNear = (point) => Math.hypot((point[0] - x) * canvas.clientWidth, (point[1] - y) * canvas.clientHeight) < REACH;
    this.#usesKeys = false;
    this.#held = this.#points.findIndex(isNear);
    if (this.#held < 0) this.#held = this.#add([x, y]);
    canvas.setPointerCapture(event.pointerId);
  }

  #drag(event) {
    if (this.#held in this.#points) this.#setPoints(this.#points.with(this.#held, this.#pointAt(event)));
  }

  #pointAt({ clientX, clientY }) {
    const { left, top, width, height } = this.#stage.canvas.getBoundingClientRect();
    const snapped = (fraction) => (fraction < SNAP ? 0 : fraction > 1 - SNAP ? 1 : inPicture(fraction));
    return [snapped((clientX - left) / width), snapped((clientY - top) / height)];
  }

  #type(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ARROWS) {
      const step = event.shiftKey ? 0.005 : 0.05;
      this.#cross = this.#cross.map((fraction, axis) => inPicture(fraction + step * ARROWS[event.key][axis]));
    } else if (event.key === "Enter" || event.key === " ") this.#add(this.#cross);
    else if (event.key === "Backspace" || event.key === "Delete") this.#setPoints(this.#points.slice(0, -1));
    else return;
    event.preventDefault();
    this.#usesKeys = true;
    this.#stage.paint();
  }

  /** If there is no room for another, it takes the last one's place. Returns its index. */
  #add(point) {
    this.#setPoints([...this.#points.slice(0, MOST_POINTS[this.#kind] - 1), point]);
    return this.#points.length - 1;
  }

  #setPoints(points) {
    this.#points = points;
    const [camera, kind] = [this.#camera, this.#kind];
    setText(find("#editor-rule"), RULES[kind]);
    this.#name.placeholder = unusedName(camera[kind], kind.slice(0, -1));
    const name = this.#name.value.trim() || this.#name.placeholder;
    const missing = whatIsMissing(kind, name, points);
    this.#toml.value = missing ? "" : toToml(camera, kind, name, points);
    const notes = ["Paste this into the configuration, and run tensord reload. The page changes nothing."];
    if (Object.hasOwn(camera[kind], name)) notes.push(`It replaces the present ${name}.`);
    if (!camera.model) notes.push("The camera needs a model first.");
    setText(find("#editor-advice"), missing || notes.join(" "));
    setText(find("#editor-copy"), "Copy TOML");
    find("#editor-copy").disabled = Boolean(missing);
    this.#stage.paint();
  }

  /** Browsers offer navigator.clipboard only on HTTPS and localhost. This way also works on a board's address. */
  #copy() {
    this.#toml.select();
    if (!document.execCommand("copy")) return;
    setText(find("#editor-copy"), "Copied");
    find("#editor-copy").focus();
  }

  #draw(sheet) {
    const place = ([x, y]) => [x * sheet.width, y * sheet.height];
    drawRegion(sheet, this.#kind, this.#points, 0.25);
    for (const point of this.#points) drawDot(sheet, place(point), 6, REGION_COLOURS[this.#kind]);
    if (!this.#usesKeys) return;
    const [x, y] = place(this.#cross);
    stroke(sheet, "#fff", (path) => path.addPath(new Path2D(`M${x - 12} ${y}h24M${x} ${y - 12}v24`)));
  }
}

function unusedName(present, stem) {
  let number = 1;
  while (Object.hasOwn(present, `${stem}${number}`)) number++;
  return `${stem}${number}`;
}
