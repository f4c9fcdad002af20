// Hands what the bridge says to the sections, and shows the state of the connection.

import { Bridge, tokenIn } from "./bridge.js";
import { Cameras } from "./cameras.js";
import { find, setText } from "./dom.js";
import { Events } from "./events.js";
import { Load } from "./load.js";
import { Photo } from "./photo.js";
import { sentence } from "./words.js";

const bridge = new Bridge({
  history: ({ samples }) => load.setHistory(samples),
  events: (news) => events.update(news),
  picture: (picture, jpeg) => cameras.show(picture, jpeg),

  overview({ machine, error, status, sample }) {
    setText(find("#machine"), machine);
    document.title = `${machine} · tensord`;
    find("#gate").hidden = true;
    if (error) return showState("No daemon", `${sentence(error)} The page goes on when it is back.`);
    find("main").hidden = find("nav").hidden = false;
    showState("Live");
    cameras.update(status.cameras);
    load.update(status, sample);
    photo.update(status.models);
  },

  lost: (reason) => showState("No bridge", `${sentence(reason)} The page keeps trying.`),

  locked(reason) {
    showState("Locked");
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    find("main").hidden = find("nav").hidden = true;
    find("#gate").hidden = false;
    setText(find("#gate-error"), reason && sentence(reason));
    find("#token").focus();
  },
});
const cameras = new Cameras(bridge);
const events = new Events(bridge, cameras);
const load = new Load();
const photo = new Photo(bridge);

function showState(state, trouble = "") {
  const isLive = state === "Live";
  setText(find("#link"), state);
  find("#link").className = `pill ${isLive ? "good" : "bad"}`;
  setText(find("#trouble"), trouble);
  find("#trouble").hidden = !trouble;
  document.body.classList.toggle("stale", !isLive);
  if (!isLive) cameras.interrupt();
}

/** Takes the token out of the address bar, where it could be seen or passed on by mistake. */
function takeTokenFromAddress() {
  const token = tokenIn(location.hash);
  if (token !== null) history.replaceState(null, "", location.pathname);
  return token;
}

find("#gate").onsubmit = (event) => {
  event.preventDefault();
  const text = find("#token").value.trim();
  event.target.reset();
  bridge.connect(tokenIn(text) ?? text);
};
find("#forget").onclick = () => bridge.forgetToken();
for (const dialog of document.querySelectorAll("dialog")) find(".close", dialog).onclick = () => dialog.close();
addEventListener("hashchange", () => {
  const token = takeTokenFromAddress();
  if (token !== null) bridge.connect(token);
});

bridge.connect(takeTokenFromAddress() ?? undefined);
