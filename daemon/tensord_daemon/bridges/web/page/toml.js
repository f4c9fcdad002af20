// A drawn zone or line as the configuration takes it. `kind` is "zones" or "lines".

export const MOST_POINTS = { zones: 256, lines: 2 };

/** What is still to do before the daemon would accept it, or "". */
export function whatIsMissing(kind, name, points) {
  if (kind === "lines" && (points.length < 2 || String(points[0]) === String(points[1]))) {
    return "Click or tap the two ends of the line. Drag a point to move it.";
  }
  if (kind === "zones" && points.length < 3) return "Click or tap three or more corners. Drag a point to move it.";
  if (kind === "zones" && isFlat(points)) return "The corners are all in one line. Move one, or add another.";
  if (kind === "zones" && crossesItself(points)) return "Two edges cross. Place the corners in order round the zone, or drag one.";
  if (/[\p{C}\p{Z}]/u.test(name.replaceAll(" ", ""))) return "The name has a character that cannot be printed.";
  return "";
}

/** TOML cannot add to an inline table, so this gives the whole key, with those that the camera has already. */
export function toToml(camera, kind, name, points) {
  const present = Object.entries(camera[kind]);
  const entries = [...new Map([...present, [name, points]])].map(([key, shape]) => {
    const pairs = shape.map((point) => `[${point.map(float).join(", ")}]`);
    return `${tomlKey(key)} = [${pairs.join(", ")}]`;
  });
  const place = `# Under [cameras.${tomlKey(camera.name)}]${present.length ? `, in place of its ${kind}` : ""}:`;
  return `${place}\n${kind} = { ${entries.join(", ")} }\n`;
}

/** A JSON string of printable characters is a TOML string too. */
const tomlKey = (name) => (/^[\w-]+$/.test(name) ? name : JSON.stringify(name));

const float = (number) => (Number.isInteger(number) ? number.toFixed(1) : String(number));

function isFlat(points) {
  const other = points.find((point) => String(point) !== String(points[0])) ?? points[0];
  return points.every((point) => !side(points[0], other, point));
}

/** By the daemon's rule, which cameras/plans.py explains. */
function crossesItself(points) {
  const corner = (at) => points[at % points.length];
  return points.some((start, index) => {
    const end = corner(index + 1);
    const sideOf = (at) => side(start, end, corner(at));
    return points.some((from, at) => {
      const to = corner(at + 1);
      return sideOf(at) * (sideOf(at + 1) || sideOf(at + 2)) < 0 && side(from, to, start) * side(from, to, end) < 0;
    });
  });
}

/** Its sign says on which side of the line through the first two points the third is. On the line it is 0. */
function side([x0, y0], [x1, y1], [x, y]) {
  const turn = (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0);
  return Math.abs(turn) > 1e-12 ? turn : 0;
}
