// How numbers and findings are put into words.

export const percent = (share) => `${Math.round(100 * share)}%`;

export const count = (number) => number.toLocaleString("en");

/** Messages of the bridge and the daemon begin in lower case, and have no full stop. */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");

export function size(bytes) {
  for (const [unit, scale] of [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]]) {
    if (bytes >= scale) return `${(bytes / scale).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export function duration(seconds) {
  for (const [unit, scale] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= scale) return `${Math.floor(seconds / scale)} ${unit}`;
  }
  return `${Math.floor(seconds)} s`;
}

export function moment(secondsSince1970) {
  const date = new Date(1000 * secondsSince1970);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** A class without a label has its index as one. */
export const className = ({ index, label }) => (label === String(index) ? `class ${index}` : label);

/** With what the camera's second model says of it. */
export const objectName = (found) => className(found) + (found.classes ? ` (${found.classes[0].label})` : "");

/** A track's number has a dozen digits. The last three tell apart those that are seen together. */
export const shortTrack = ({ track }) => (track === undefined ? "" : `#${String(track).slice(-3)}`);

/** One that was compiled from bytes has no name. */
export const modelName = (model) => model.name || model.digest.slice(0, 12);

export const isBackground = ({ label }) => /^_*background_*$/i.test(label);
