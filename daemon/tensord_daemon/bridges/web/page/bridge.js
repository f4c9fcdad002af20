// The connection to the bridge. It carries the token, and comes back by itself.

const STORAGE_KEY = "tensord-token";
const RETRY_MS = 1000;
/** The bridge speaks every second or so. After this long, the network has dropped the connection unannounced. */
const SILENCE_MS = 15000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A picture's message: the length of a JSON header, the header, and a JPEG. */
export function unpack(buffer) {
  const end = 4 + new DataView(buffer).getUint32(0, true);
  const picture = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, end - 4)));
  return { picture, jpeg: new Blob([new Uint8Array(buffer, end)], { type: "image/jpeg" }) };
}

/** The token in an address that the bridge printed, if the text is one. */
export function tokenIn(text) {
  const escaped = /#(token=\S*)/.exec(text);
  return escaped && new URLSearchParams(escaped[1]).get("token");
}

/** Unlike a cookie, local storage is not shared with other ports of the host. A browser may forbid it. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export class Bridge {
  maxPhotoBytes = Infinity;
  #listener;
  #token = withStorage((storage) => storage.getItem(STORAGE_KEY)) ?? "";
  #edition = null;
  #socket = null;
  #timer = 0;
  #attempts = 0;
  #watched = [];

  /** The listener has `locked(reason)`, `lost(reason)`, `picture(picture, jpeg)`, and a method for each type of text. */
  constructor(listener) {
    this.#listener = listener;
  }

  async connect(token = this.#token) {
    this.#token = token;
    this.#hangUp();
    const attempt = ++this.#attempts;
    try {
      const hello = await (await this.request("hello", { signal: AbortSignal.timeout(SILENCE_MS) })).json();
      if (attempt !== this.#attempts) return;
      withStorage((storage) => storage.setItem(STORAGE_KEY, token));
      if ((this.#edition ??= hello.edition) !== hello.edition) location.reload();
      this.maxPhotoBytes = hello.max_photo_bytes;
      this.#openSocket();
    } catch (error) {
      if (attempt !== this.#attempts) return;
      if (error.status === 401) this.#listener.locked(token ? error.message : "");
      else this.#retry(error.message);
    }
  }

  forgetToken() {
    withStorage((storage) => storage.removeItem(STORAGE_KEY));
    location.reload();
  }

  async request(path, options = {}) {
    // A header cannot hold every character. A token with such a one is wrong, and stays so.
    const headers = { Authorization: `Bearer ${this.#token.replace(/[^!-~]/g, " ?")}` };
    const reply = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
      throw new Refusal(0, "the bridge does not answer");
    });
    if (reply.ok) return reply;
    const body = await reply.json().catch(() => ({})); // A proxy's reply is not JSON.
    throw new Refusal(reply.status, body.error ?? `the server answered with the status ${reply.status}`);
  }

  /** Say which cameras are in sight. The bridge encodes no others. */
  watch(cameras) {
    this.#watched = cameras;
    send(this.#socket, { type: "watch", cameras });
  }

  #openSocket() {
    const address = new URL("api/live", location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const hex = Array.from(this.#token, (letter) => letter.charCodeAt(0).toString(16)).join("");
    const socket = (this.#socket = new WebSocket(address, ["tensord", `token.${hex}`]));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.watch(this.#watched);
    socket.onclose = () => this.#retry("the bridge does not answer");
    socket.onmessage = ({ data }) => this.#receive(socket, data);
    this.#awaitWord();
  }

  async #receive(socket, data) {
    this.#awaitWord();
    if (typeof data === "string") {
      const message = JSON.parse(data);
      this.#listener[message.type](message);
      return;
    }
    const { picture, jpeg } = unpack(data);
    try {
      await this.#listener.picture(picture, jpeg);
    } finally {
      send(socket, { type: "shown", camera: picture.camera }); // The bridge sends more only in return for this.
    }
  }

  #awaitWord() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#retry("the bridge has fallen silent"), SILENCE_MS);
  }

  #retry(reason) {
    this.#hangUp();
    this.#listener.lost(reason);
    this.#timer = setTimeout(() => this.connect(), RETRY_MS);
  }

  #hangUp() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
    this.#socket = null;
  }
}

function send(socket, message) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
}
