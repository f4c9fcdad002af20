// A canvas that shows a picture. The picture and its findings are painted together, so they are never out of step.

import { find, freshContext } from "./dom.js";
import { drawPicture } from "./overlay.js";

export class Stage {
  /** Has the `zones` and `lines` to draw. */
  regions = {};
  /** Draws on top of all else. */
  decorate = () => {};
  #bitmap = null;
  #picture = null;
  #asked = 0;
  #shown = 0;
  #resizing = new ResizeObserver(() => this.paint());

  constructor(root) {
    this.root = root;
    this.canvas = find("canvas", root);
    this.#resizing.observe(this.canvas);
  }

  /** Says whether it did: a later picture may be decoded first. Without a size, `picture` has the JPEG's. */
  async show(picture, jpeg) {
    const turn = ++this.#asked;
    const bitmap = await createImageBitmap(jpeg);
    if (turn < this.#shown) {
      bitmap.close();
      return false;
    }
    this.#shown = turn;
    this.#bitmap?.close();
    this.#bitmap = bitmap;
    this.#picture = { width: bitmap.width, height: bitmap.height, ...picture };
    this.setSize(this.#picture);
    this.paint();
    return true;
  }

  setSize({ width, height }) {
    if (width) this.root.style.setProperty("--ratio", width / height);
  }

  clear() {
    this.#shown = ++this.#asked;
    this.#bitmap?.close();
    this.#bitmap = this.#picture = null;
    this.paint();
  }

  close() {
    this.clear();
    this.#resizing.disconnect();
  }

  paint() {
    const sheet = freshContext(this.canvas);
    if (!this.#bitmap || !sheet.width) return;
    sheet.context.imageSmoothingQuality = "medium";
    sheet.context.drawImage(this.#bitmap, 0, 0, sheet.width, sheet.height);
    drawPicture(sheet, this.#picture, this.regions);
    this.decorate(sheet);
  }
}
