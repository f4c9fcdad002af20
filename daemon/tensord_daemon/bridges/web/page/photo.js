// A tile for each served model. Drop a photo on it, or press it and choose one.

import { unpack } from "./bridge.js";
import { KeyedList, element, find, setText } from "./dom.js";
import { colourOf } from "./overlay.js";
import { Stage } from "./stage.js";
import { className, isBackground, percent, sentence, size } from "./words.js";

export class Photo {
  #bridge;
  #chooser = find("#photo-file");
  #stage = new Stage(find("#answer .stage"));
  #tiles = new KeyedList(find("#model-list"), (name) => this.#tile(name));
  #pending = null;

  constructor(bridge) {
    this.#bridge = bridge;
    // The browser would leave the page to show a photo that is dropped beside a tile.
    for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
  }

  update(models) {
    const served = models.filter((model) => model.served);
    this.#tiles.show(served.map((model) => model.name));
    for (const { name, state } of served) {
      const advice = state === "ready" ? "Drop a photo here, or choose one" : `Not ready: ${state.replace("_", " ")}`;
      setText(find("span", this.#tiles.parts.get(name).root), advice);
    }
    find("#no-models").hidden = served.length > 0;
  }

  #tile(model) {
    const root = element("button", "model", element("strong", "", model), element("span"));
    root.onclick = () => {
      this.#chooser.value = ""; // Or choosing the same file again would be no change.
      this.#chooser.onchange = () => this.#ask(model, this.#chooser.files[0]);
      this.#chooser.click();
    };
    root.ondragover = () => root.classList.add("over");
    root.ondragleave = () => root.classList.remove("over");
    root.ondrop = ({ dataTransfer }) => {
      root.classList.remove("over");
      this.#ask(model, dataTransfer.files[0]);
    };
    return { root };
  }

  async #ask(model, file) {
    this.#pending?.abort();
    const { signal } = (this.#pending = new AbortController());
    setText(find("#answer-title"), file ? `${model} on ${file.name}` : model);
    this.#report("Looking…");
    try {
      if (!file) throw new Error("that was no file; save the photo first, and drop the file");
      const limit = this.#bridge.maxPhotoBytes;
      if (file.size > limit) throw new Error(`the file has ${size(file.size)}, which is over the limit of ${size(limit)}`);
      const query = new URLSearchParams({ model });
      const reply = await this.#bridge.request(`answer?${query}`, { method: "POST", body: file, signal });
      const { picture, jpeg } = unpack(await reply.arrayBuffer());
      await this.#stage.show(picture, jpeg);
      if (!signal.aborted) this.#reportAnswer(picture);
    } catch (error) {
      if (!signal.aborted) this.#report(sentence(error.message), { style: "error" });
    }
  }

  #reportAnswer({ classes, objects, segments, milliseconds }) {
    // A quantized model scores most classes 0, and those say nothing.
    const findings = [...classes.filter((each, rank) => each.score > 0 || !rank), ...objects, ...segments];
    const outcome = segments.length
      ? "Each class's share of the picture"
      : classes.length
        ? "The best classes"
        : `${objects.length || "No"} object${objects.length === 1 ? "" : "s"} with a score of 50% or more`;
    this.#report(`${outcome}, in ${milliseconds.toFixed(1)} ms.`, { findings });
  }

  #report(text, { style = "quiet", findings = null } = {}) {
    find("#answer").hidden = false;
    this.#stage.root.hidden = !findings;
    find("#answer-note").className = style;
    setText(find("#answer-note"), text);
    find("#answer-list").replaceChildren(...(findings ?? []).map(scoreRow));
    find("#answer").scrollIntoView({ block: "nearest" });
  }
}

function scoreRow(found) {
  const meter = element("span", "meter");
  meter.style.setProperty("--share", found.score);
  if (found.box) meter.style.setProperty("--colour", isBackground(found) ? "var(--quiet)" : colourOf(found));
  return element("li", "", element("bdi", "", className(found)), element("span", "quiet", percent(found.score)), meter);
}
