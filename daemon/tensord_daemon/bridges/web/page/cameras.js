// A card for each camera. Only those that are in sight get pictures.

import { KeyedList, find, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { Stage } from "./stage.js";
import { className, objectName, percent, sentence } from "./words.js";

/** A picture of this age no longer passes for live, unless its camera is as slow as that. */
const STALE_MS = 5000;

export class Cameras {
  #bridge;
  #inSight = new Set();
  #editor = new Editor(() => this.#tellBridge());
  #cards = new KeyedList(find("#camera-list"), (name) => new Card(name, this.#editor, this.#noteSight));

  constructor(bridge) {
    this.#bridge = bridge;
    document.addEventListener("visibilitychange", () => this.#tellBridge());
  }

  /** The camera's latest status, if it still exists. */
  named(name) {
    return this.#cards.parts.get(name)?.camera;
  }

  update(cameras) {
    this.#cards.show(cameras.map((camera) => camera.name));
    for (const camera of cameras) this.#cards.parts.get(camera.name).update(camera);
    this.#editor.update(this.named(this.#editor.cameraName));
    find("#no-cameras").hidden = cameras.length > 0;
  }

  /** No picture may pass for a live one while the bridge or the daemon is away. */
  interrupt() {
    for (const card of this.#cards.parts.values()) card.cover("No connection", "");
    find("#no-cameras").hidden = true;
  }

  async show(picture, jpeg) {
    const camera = this.named(picture.camera);
    if (!camera) return;
    const named = { ...picture, keypoint_names: camera.keypoint_names };
    await Promise.all([this.#cards.parts.get(camera.name).show(named, jpeg), this.#editor.show(named, jpeg)]);
  }

  #noteSight = (name, isInSight) => {
    if (isInSight) this.#inSight.add(name);
    else this.#inSight.delete(name);
    this.#tellBridge();
  };

  #tellBridge() {
    const names = this.#editor.cameraName ? [this.#editor.cameraName] : [...this.#inSight];
    this.#bridge.watch(document.hidden ? [] : names);
  }
}

class Card {
  root = find("#camera-card").content.firstElementChild.cloneNode(true);
  camera = null;
  #stage = new Stage(find(".stage", this.root));
  #latest = null;
  /** When the picture came, if nothing has put it out of date since. */
  #shownAt = -Infinity;
  #sight;
  #noteSight;

  constructor(name, editor, noteSight) {
    this.#noteSight = (isInSight) => noteSight(name, isInSight);
    this.#sight = new IntersectionObserver((changes) => this.#noteSight(changes.at(-1).isIntersecting), {
      rootMargin: "100px",
    });
    this.#sight.observe(this.root);
    this.root.ariaLabel = name;
    this.#stage.canvas.ariaLabel = `The picture of ${name}`;
    setText(this.#part("h3"), name);
    this.#part(".draw").onclick = () => editor.open(this.camera, ...this.#latest);
    this.#part(".enlarge").onclick = ({ target }) => {
      target.ariaPressed = this.root.classList.toggle("large");
      setText(target, target.ariaPressed === "true" ? "Shrink" : "Enlarge");
      this.root.scrollIntoView({ block: "nearest" });
    };
  }

  update(camera) {
    this.camera = this.#stage.regions = camera;
    this.#stage.setSize(camera);
    const facts = [camera.width && `${camera.width}×${camera.height}`, camera.model || "no model"];
    if (camera.state === "streaming") facts.push(`${camera.rate.toFixed(1)}/s`);
    setText(this.#part(".facts"), facts.filter(Boolean).join(" · "));
    setText(this.#part(".totals"), totals(camera));
    const remarks = [camera.state === "streaming" && camera.error, camera.notice].filter(Boolean);
    setText(this.#part(".remark"), remarks.map(sentence).join(" "));
    this.#part(".draw").disabled = !this.#latest;
    const isFresh = performance.now() - this.#shownAt < Math.max(STALE_MS, 3000 / camera.rate);
    if (camera.state !== "streaming") this.cover(...whyOffline(camera));
    else if (isFresh) this.#part(".veil").hidden = true;
    else this.cover("Waiting for a picture", "");
  }

  cover(title, reason) {
    this.#shownAt = -Infinity;
    this.#part(".veil").hidden = false;
    setText(this.#part(".veil strong"), title);
    setText(this.#part(".veil span"), reason);
    setText(this.#part(".seen"), "");
  }

  async show(picture, jpeg) {
    if (!(await this.#stage.show(picture, jpeg))) return;
    this.#latest = [picture, jpeg];
    this.#shownAt = performance.now();
    this.#part(".draw").disabled = false;
    if (this.camera.state === "streaming") this.#part(".veil").hidden = true;
    setText(this.#part(".seen"), this.camera.model ? summary(picture) : "");
  }

  close() {
    this.#sight.disconnect();
    this.#noteSight(false);
    this.#stage.close();
  }

  #part(selector) {
    return find(selector, this.root);
  }
}

function whyOffline({ state, error, source }) {
  if (error) return ["Offline", sentence(error)];
  if (state === "ended") return ["Offline", "Its source has ended. With loop = true, a video file plays again."];
  return ["Connecting", source];
}

/** How often each zone was entered and each line crossed, since the camera started. */
function totals({ entries, crossings }) {
  const zones = Object.entries(entries).map(([zone, count]) => `${zone}: ${count} entered`);
  const ways = (counts) => Object.entries(counts).map(([direction, count]) => `${count} ${direction}`);
  const lines = Object.entries(crossings).map(([line, counts]) => `${line}: ${ways(counts).join(", ")}`);
  return [...zones, ...lines].join(" · ");
}

/** What the picture shows, in words. */
function summary({ classes, objects }) {
  if (classes.length) return classes.slice(0, 3).map((each) => `${className(each)} ${percent(each.score)}`).join(", ");
  const counts = new Map();
  for (const found of objects) {
    const name = objectName(found) + (found.zones ? ` in ${found.zones.join(" and ")}` : "");
    counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  const parts = [...counts].sort().map(([name, number]) => (number > 1 ? `${number} × ${name}` : name));
  return parts.join(", ") || "Nothing found";
}
