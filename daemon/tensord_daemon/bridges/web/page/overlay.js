// Draws zones, lines and a model's findings. A `sheet` is a canvas's context, with its width and height.

import { FONT } from "./dom.js";
import { className, isBackground, objectName, percent, shortTrack } from "./words.js";

const COLOURS = ["#2dd4bf", "#fb923c", "#a3e635", "#f9a8d4", "#7dd3fc", "#fca5a5", "#c4b5fd", "#86efac"];
export const REGION_COLOURS = { zones: "#fde047", lines: "#f0abfc" };
const INK = "#0a0c10";
const TAG_HEIGHT = 19;
/** From one row of tags to the next. */
const TAG_PITCH = TAG_HEIGHT + 3;
const CORNER_TAGS = 5;
/** On a picture of less than this width, in CSS pixels, a tag has no room for both the track and the score. */
const NARROW = 420;
/** A keypoint with a lower score is out of sight, and its place is a guess. */
const SEEN = 0.3;
const SIDE = ["nose *eye", "*eye *ear", "*shoulder *elbow", "*elbow *wrist", "*shoulder *hip", "*hip *knee", "*knee *ankle"];
const LIMBS = [
  "leftshoulder rightshoulder",
  "lefthip righthip",
  ...["left", "right"].flatMap((side) => SIDE.map((limb) => limb.replaceAll("*", side))),
].map((limb) => limb.split(" "));

/** A tracked object keeps a colour of its own. Others have their class's. */
export const colourOf = (found) => COLOURS[(found.track ?? found.index) % COLOURS.length];

/** `regions` has `zones` and `lines`, in fractions of the picture. */
export function drawPicture(sheet, picture, regions) {
  const { objects = [], segments = [], classes = [] } = picture;
  const scale = sheet.width / picture.width;
  const worstFirst = objects.toReversed();
  for (const found of [...segments, ...worstFirst]) {
    if (found.mask && !isBackground(found)) drawMask(sheet, found, scale);
  }
  for (const kind of ["zones", "lines"]) {
    for (const [name, points] of Object.entries(regions[kind] ?? {})) {
      const isOccupied = objects.some((found) => found.zones?.includes(name));
      drawRegion(sheet, kind, points, isOccupied ? 0.2 : 0.07);
    }
  }
  drawRegionTags(sheet, regions);
  for (const found of worstFirst) {
    const [x0, y0, x1, y1] = found.box.map((side) => side * scale);
    stroke(sheet, colourOf(found), (path) => path.roundRect(x0, y0, x1 - x0, y1 - y0, 3));
    drawPose(sheet, found, picture.keypoint_names ?? [], scale);
  }
  for (const found of worstFirst) {
    const score = sheet.width < NARROW && found.track ? "" : percent(found.score);
    const text = [objectName(found), shortTrack(found), score].filter(Boolean).join(" ");
    drawTag(sheet, text, found.box[0] * scale - 1, found.box[1] * scale - TAG_HEIGHT - 2, colourOf(found), INK);
  }
  // What has no box is named in the corner.
  const boxless = segments.length ? segments.filter((part) => !isBackground(part)) : classes.slice(0, 1);
  boxless.slice(0, CORNER_TAGS).forEach((each, row) => {
    drawTag(sheet, `${className(each)} ${percent(each.score)}`, 8, 8 + row * TAG_PITCH, colourOf(each), INK);
  });
}

export function drawRegion(sheet, kind, fractions, opacity) {
  const { context } = sheet;
  const colour = REGION_COLOURS[kind];
  const points = fractions.map(([x, y]) => [x * sheet.width, y * sheet.height]);
  context.setLineDash(kind === "zones" ? [7, 5] : []);
  const outline = stroke(sheet, colour, (path) => {
    for (const point of points) path.lineTo(...point);
    if (kind === "zones" && points.length > 2) path.closePath();
  });
  context.setLineDash([]);
  Object.assign(context, { globalAlpha: opacity, fillStyle: colour }).fill(outline, "evenodd");
  context.globalAlpha = 1;
  if (kind === "lines") for (const point of points) drawDot(sheet, point, 3.5, colour);
}

/** Objects have their tags on top, so a region has its own at the bottom, or in the nearest row that is free. */
function drawRegionTags(sheet, regions) {
  const taken = [];
  const isFree = ({ left, top, length }) =>
    taken.every((tag) => Math.abs(tag.top - top) >= TAG_HEIGHT || tag.left >= left + length || left >= tag.left + tag.length);
  for (const kind of ["zones", "lines"]) {
    for (const [name, fractions] of Object.entries(regions[kind] ?? {})) {
      const points = fractions.map(([x, y]) => [x * sheet.width, y * sheet.height]);
      const [x, y] = points.reduce((best, point) => (point[1] - point[0] / 99 > best[1] - best[0] / 99 ? point : best));
      const wanted = placeTag(sheet, name, x, y + 5);
      let place = wanted;
      for (let shift = TAG_PITCH; !isFree(place) && shift < sheet.height; shift += TAG_PITCH) {
        place = [-shift, shift].map((down) => placeTag(sheet, name, x, wanted.top + down)).find(isFree) ?? wanted;
      }
      taken.push(place);
      drawTag(sheet, name, place.left, place.top, `${INK}cc`, REGION_COLOURS[kind]);
    }
  }
}

export function drawDot({ context }, [x, y], radius, colour) {
  const dot = new Path2D();
  dot.arc(x, y, radius, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: colour, strokeStyle: INK, lineWidth: 1 });
  context.fill(dot);
  context.stroke(dot);
}

/** A dark edge keeps a line visible on any picture. */
export function stroke({ context }, colour, trace) {
  const path = new Path2D();
  trace(path);
  context.lineJoin = context.lineCap = "round";
  Object.assign(context, { strokeStyle: `${INK}59`, lineWidth: 4 }).stroke(path);
  Object.assign(context, { strokeStyle: colour, lineWidth: 2 }).stroke(path);
  return path;
}

function drawMask({ context }, found, scale) {
  const [x0, y0, x1, y1] = found.box;
  const pixels = new ImageData(x1 - x0, y1 - y0);
  const tint = Uint8Array.from(`${colourOf(found)}80`.match(/\w\w/g), (hex) => parseInt(hex, 16));
  const [word] = new Uint32Array(tint.buffer);
  const words = new Uint32Array(pixels.data.buffer);
  let start = 0;
  found.mask.forEach((length, run) => {
    if (run % 2) words.fill(word, start, start + length);
    start += length;
  });
  const stencil = new OffscreenCanvas(pixels.width, pixels.height);
  stencil.getContext("2d").putImageData(pixels, 0, 0);
  context.drawImage(stencil, x0 * scale, y0 * scale, pixels.width * scale, pixels.height * scale);
}

/** Limbs join the points whose names are those of a person's joints. */
function drawPose(sheet, found, names, scale) {
  const seen = (found.keypoints ?? [])
    .map(([x, y, score], index) => ({ point: [x * scale, y * scale], score, name: names[index] ?? "" }))
    .filter(({ score }) => score >= SEEN);
  const joints = new Map(seen.map(({ name, point }) => [name.toLowerCase().replace(/[^a-z]/g, ""), point]));
  stroke(sheet, colourOf(found), (path) => {
    for (const [start, end] of LIMBS.filter((limb) => limb.every((joint) => joints.has(joint)))) {
      path.moveTo(...joints.get(start));
      path.lineTo(...joints.get(end));
    }
  });
  for (const { point } of seen) drawDot(sheet, point, 2.5, "#fff");
}

/** As near to (x, y) as it fits in the picture. */
function placeTag({ context, width, height }, text, x, y) {
  context.font = `600 11px ${FONT}`;
  const length = context.measureText(text).width + 10;
  const left = Math.max(0, Math.min(x, width - length));
  const top = Math.max(0, Math.min(y, height - TAG_HEIGHT));
  return { left, top, length };
}

function drawTag(sheet, text, x, y, background, colour) {
  const { context } = sheet;
  const { left, top, length } = placeTag(sheet, text, x, y);
  Object.assign(context, { textBaseline: "middle", fillStyle: background });
  context.beginPath();
  context.roundRect(left, top, length, TAG_HEIGHT, 4);
  context.fill();
  context.fillStyle = colour;
  context.fillText(text, left + 5, top + TAG_HEIGHT / 2 + 0.5);
}
