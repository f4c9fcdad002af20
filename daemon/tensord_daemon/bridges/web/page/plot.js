// A plot of some quantities over the last minutes, with a legend that gives their present values.

import { FONT, element, find, freshContext } from "./dom.js";

/** In seconds. The shortest that holds all samples is used, so that a young plot is not nearly empty. */
const SPANS = [60, 120, 180, 300];
/** Samples that are further apart than this, in seconds, are not joined. */
const GAP = 5;
const MARGIN = { left: 40, right: 4, top: 8, bottom: 20 };

export class Plot {
  #root;
  #key;
  #least;
  #format;
  #samples = [];
  /** By name, a place in the palette, which stays the same while others come and go. */
  #places = new Map();

  /** It shows `sample[key]`, which has a value for each name. Its axis reaches at least `least`. */
  constructor(root, key, least, format) {
    [this.#root, this.#key, this.#least, this.#format] = [root, key, least, format];
    new ResizeObserver(() => this.#paint()).observe(root);
  }

  show(samples) {
    const now = samples.at(-1)?.time;
    this.#samples = samples
      .map((sample) => ({ age: now - sample.time, values: new Map(Object.entries(sample[this.#key])) }))
      .filter(({ age }) => age <= SPANS.at(-1));
    this.#paint();
  }

  #paint() {
    const style = getComputedStyle(this.#root);
    const palette = style.getPropertyValue("--series").trim().split(/\s+/);
    const entries = this.#samples.flatMap(({ values }) => [...values]);
    const busy = entries.filter(([, value]) => value > 0); // Idle ones would only crowd the legend.
    const series = [...new Map(busy.length ? busy : entries).keys()].map((name) => {
      if (!this.#places.has(name)) this.#places.set(name, this.#places.size);
      return { name, colour: palette[this.#places.get(name) % palette.length] };
    });
    find(".legend", this.#root).replaceChildren(...series.map((each) => this.#legendEntry(each)));

    const { context, width, height } = freshContext(find("canvas", this.#root));
    const span = SPANS.find((seconds) => seconds >= (this.#samples[0]?.age ?? 0));
    const top = roundUp(this.#samples.reduce((most, { values }) => Math.max(most, ...values.values()), this.#least));
    const x = (age) => width - MARGIN.right - (age / span) * (width - MARGIN.left - MARGIN.right);
    const y = (value) => MARGIN.top + (1 - value / top) * (height - MARGIN.top - MARGIN.bottom);

    Object.assign(context, { font: `11px ${FONT}`, textBaseline: "middle", textAlign: "right" });
    for (const value of [0, top / 2, top]) {
      context.fillStyle = style.getPropertyValue("--edge");
      context.fillRect(x(span), Math.round(y(value)), x(0) - x(span), 1);
      context.fillStyle = style.getPropertyValue("--quiet");
      context.fillText(this.#format(value), MARGIN.left - 8, y(value));
    }
    context.fillText("now", x(0), height - 7);
    context.textAlign = "left";
    context.fillText(`${span / 60} min ago`, x(span), height - 7);

    for (const { name, colour } of series) {
      Object.assign(context, { strokeStyle: colour, fillStyle: `${colour}1f`, lineWidth: 2, lineJoin: "round" });
      for (const stretch of this.#stretches(name)) {
        const path = new Path2D();
        for (const { age, values } of stretch) path.lineTo(x(age), y(values.get(name)));
        context.stroke(path);
        path.lineTo(x(stretch.at(-1).age), y(0));
        path.lineTo(x(stretch[0].age), y(0));
        context.fill(path);
      }
    }
  }

  #legendEntry({ name, colour }) {
    const value = this.#samples.at(-1).values.get(name);
    const entry = element("li", "", element("bdi", "", name));
    if (value !== undefined) entry.append(" ", element("b", "", this.#format(value)));
    entry.style.setProperty("--colour", colour);
    return entry;
  }

  /** The runs of samples in which the name has a value and there is no gap. */
  #stretches(name) {
    const stretches = [];
    for (const sample of this.#samples.filter(({ values }) => values.has(name))) {
      if (stretches.at(-1)?.at(-1).age - sample.age <= GAP) stretches.at(-1).push(sample);
      else stretches.push([sample]);
    }
    return stretches;
  }
}

function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 4, 6, 8, 10].find((factor) => factor * decade >= value);
}
