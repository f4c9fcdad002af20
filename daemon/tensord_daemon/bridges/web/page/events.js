// The latest events. A thumbnail is fetched once it is in sight, and the whole snapshot on a click.

import { KeyedList, element, find, setText } from "./dom.js";
import { Stage } from "./stage.js";
import { moment, objectName, sentence, shortTrack } from "./words.js";

const THUMBNAIL_SIDE = 128;

export class Events {
  #bridge;
  #cameras;
  #added = new Map();
  #rows = new KeyedList(find("#event-list"), (number) => this.#row(this.#added.get(number)));
  #stage = new Stage(find("#snapshot .stage"));
  #opened = null;

  constructor(bridge, cameras) {
    this.#bridge = bridge;
    this.#cameras = cameras;
  }

  update({ added, kept }) {
    this.#added = new Map(added.map((event) => [event.number, event]));
    this.#rows.show(kept.toReversed());
    find("#no-events").hidden = kept.length > 0;
  }

  #row(event) {
    const [subject, deed] = describe(event);
    const details = [event.camera, event.found && shortTrack(event.found), moment(event.time)].filter(Boolean);
    const words = element("span", "", element("b", "", element("bdi", "", subject)), ` ${deed}`);
    words.append(element("small", "", details.join(" · ")));
    if (!event.has_snapshot) {
      const dot = element("span", `pill ${{ online: "good", offline: "bad" }[event.kind] ?? ""}`);
      return { root: element("li", "", element("div", "event", dot, words)) };
    }
    const canvas = Object.assign(element("canvas"), { width: THUMBNAIL_SIDE, height: THUMBNAIL_SIDE });
    const button = element("button", "event", canvas, words);
    button.onclick = () => this.#open(event);
    const sight = new IntersectionObserver(async (changes) => {
      if (!changes.at(-1).isIntersecting) return;
      const jpeg = await this.#fetch(event, "thumbnail").catch(() => null); // A click on the row tells why.
      if (!jpeg) return;
      sight.disconnect();
      canvas.getContext("2d").drawImage(await createImageBitmap(jpeg), 0, 0, THUMBNAIL_SIDE, THUMBNAIL_SIDE);
    });
    sight.observe(canvas);
    return { root: element("li", "", button), close: () => sight.disconnect() };
  }

  async #open(event) {
    const camera = this.#cameras.named(event.camera) ?? {};
    const note = find("#snapshot-note");
    this.#opened = event;
    this.#stage.regions = camera;
    this.#stage.clear();
    setText(find("#snapshot-title"), describe(event).join(" "));
    setText(note, `${event.camera} · track ${event.found.track} · ${moment(event.time)}`);
    find("#snapshot").showModal();
    try {
      const jpeg = await this.#fetch(event, "snapshot");
      const picture = { objects: [event.found], keypoint_names: camera.keypoint_names };
      if (this.#opened === event) await this.#stage.show(picture, jpeg);
    } catch (error) {
      if (this.#opened === event) setText(note, sentence(error.message));
    }
  }

  async #fetch(event, kind) {
    return (await this.#bridge.request(`events/${event.number}/${kind}`)).blob();
  }
}

/** Who, and what they did. */
function describe({ kind, camera, found, name, direction }) {
  if (!found) return [camera, kind === "online" ? "came online" : "went offline"];
  return [objectName(found), [kind, name].filter(Boolean).join(" ") + (direction ? `, going ${direction}` : "")];
}
