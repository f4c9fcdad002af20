// Making elements. Strings always become text nodes, so no name or label is ever read as markup.

export const FONT = getComputedStyle(document.documentElement).fontFamily;

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Leaves text that has not changed alone, so that a selection stays and a screen reader does not repeat it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Children that stand for the items of a changing list. One that stays keeps its place, and so the focus. */
export class KeyedList {
  #parent;
  #make;
  /** By key: an object with a `root` element, and perhaps a `close` method. */
  parts = new Map();

  constructor(parent, make) {
    this.#parent = parent;
    this.#make = make;
  }

  show(keys) {
    const wanted = new Set(keys);
    for (const [key, part] of this.parts) {
      if (wanted.has(key)) continue;
      part.close?.();
      part.root.remove();
      this.parts.delete(key);
    }
    keys.forEach((key, place) => {
      if (!this.parts.has(key)) this.parts.set(key, this.#make(key));
      const { root } = this.parts.get(key);
      const occupant = this.#parent.children[place] ?? null;
      if (occupant !== root) this.#parent.insertBefore(root, occupant);
    });
  }
}

/** Clears a canvas, gives it the screen's resolution, and returns a context that counts CSS pixels. */
export function freshContext(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const [columns, rows] = [width, height].map((side) => Math.round(side * devicePixelRatio));
  if (canvas.width !== columns || canvas.height !== rows) Object.assign(canvas, { width: columns, height: rows });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return { context, width, height };
}
