// Devices, workers, models and clients, as `tensord top` shows them.

import { element, find, setText } from "./dom.js";
import { Plot } from "./plot.js";
import { count, duration, modelName, percent, size } from "./words.js";

const KEPT_SAMPLES = 300;

const times = ({ activity }, key) =>
  activity.run_ms.p99 ? `${activity[key].p50.toFixed(2)} / ${activity[key].p99.toFixed(2)}` : "–";

/** A column is a title, a CSS class, and a function from a record of the status to the cell's text. */
const ACTIVITY = [
  ["Runs/s", "number", ({ activity }) => activity.rate.toFixed(1)],
  ["Run ms, p50 / p99", "number", (record) => times(record, "run_ms")],
  ["Queue ms, p50 / p99", "number", (record) => times(record, "queue_ms")],
  ["Runs", "number", ({ activity }) => count(activity.runs)],
  ["Failed", "number", ({ activity }) => count(activity.failed)],
  ["Dropped", "number", ({ activity }) => count(activity.dropped)],
];

const TABLES = {
  devices: [
    ["Devices", "", (device) => device.name],
    ["Busy", "number share", (device) => percent(device.busy)],
    ["Running on", "prose", backends],
  ],
  workers: [
    ["Workers", "", (worker) => worker.name],
    ["Lanes", "number", (worker) => count(worker.lanes)],
    ["Queued", "number", (worker) => count(worker.queued)],
    ["Restarts", "number", (worker) => count(worker.restarts)],
    ["Last death", "prose", (worker) => worker.last_death || "–"],
  ],
  models: [
    ["Models", "", modelName],
    ["Device", "", (model) => model.device || "–"],
    ["State", "", (model) => model.state.replace("_", " ")],
    ...ACTIVITY,
    ["Memory", "number", (model) => size(model.memory_bytes)],
  ],
  clients: [
    ["Clients", "", (client) => client.name],
    ["Process", "number", (client) => String(client.pid)],
    ["Models", "prose", (client) => client.models.join(", ") || "–"],
    ...ACTIVITY,
    ["Memory", "number", (client) => size(client.shared_memory_bytes)],
  ],
};

export class Load {
  #samples = [];
  #plots = [
    new Plot(find("#busy-plot"), "busy", 0.1, percent),
    new Plot(find("#rate-plot"), "rates", 2, (rate) => count(Number(rate.toFixed(rate < 10 ? 1 : 0)))),
  ];
  #tables = Object.entries(TABLES).map(([key, columns]) => new Table(key, columns));

  setHistory(samples) {
    this.#samples = samples.slice(-KEPT_SAMPLES);
    for (const plot of this.#plots) plot.show(this.#samples);
  }

  update(status, sample) {
    this.setHistory([...this.#samples, sample]);
    for (const table of this.#tables) table.update(status);

    const problems = status.models.filter((model) => model.reason).map((model) => `${modelName(model)}: ${model.reason}`);
    if (status.config_error) problems.push(`The last reload was refused: ${status.config_error}`);
    const list = find("#problems");
    if (list.textContent !== problems.join("")) list.replaceChildren(...problems.map((text) => element("li", "", text)));
    list.hidden = problems.length === 0;

    const budgets = Object.entries(status.budgets).map(([name, { used, limit }]) => {
      const amount = name.endsWith("memory") ? size : count;
      return `${name.replace("_", " ")} ${amount(used)} of ${amount(limit)}`.replaceAll(" ", "\u00a0");
    });
    setText(find("#daemon"), [`tensord ${status.version}`, `up ${duration(status.uptime_seconds)}`, ...budgets].join(" · "));
  }
}

class Table {
  #key;
  #columns;
  #body = element("tbody");
  #root;

  constructor(key, columns) {
    [this.#key, this.#columns] = [key, columns];
    const titles = element("tr", "", ...columns.map(([title, style]) => element("th", style, title)));
    const table = element("table", "", element("thead", "", titles), this.#body);
    this.#root = element("div", columns.length > ACTIVITY.length ? "card wide" : "card", table);
    // On a narrow screen it scrolls sideways, which must work by keyboard too.
    Object.assign(this.#root, { id: key, tabIndex: 0, role: "region", ariaLabel: columns[0][0], hidden: true });
    find("#tables").append(this.#root);
  }

  update(status) {
    const records = status[this.#key];
    this.#root.hidden = records.length === 0;
    while (this.#body.rows.length > records.length) this.#body.deleteRow(-1);
    records.forEach((record, index) => {
      const row = this.#body.rows[index] ?? this.#body.insertRow();
      row.style.setProperty("--share", record.busy ?? 0);
      this.#columns.forEach(([, style, text], column) => {
        setText(row.cells[column] ?? row.appendChild(element("td", style)), text(record, status));
      });
    });
  }
}

function backends(device, status) {
  const models = status.models.filter((model) => model.device === device.name && model.backend);
  const names = models.map((model) => model.backend + (model.on_fallback ? " (fallback to the CPU)" : ""));
  return [...new Set(names)].join("; ") || "–";
}
