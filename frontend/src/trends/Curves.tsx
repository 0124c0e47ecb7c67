import { useRef } from "preact/hooks";
import type uPlot from "uplot";
import { go } from "../address";
import { extent, figure } from "../format";
import { Key } from "../parts/frame";
import { logScale, Plot } from "../parts/Plot";
import { colour } from "../parts/theme";
import { describe, findings, GAP, index, isBroken, type Series, type Table } from "./model";

const RUNS = ["suspect", "reference"];
const BROKEN = ["broken", "broken-reference"];
const FEW_POINTS = 30;

export function Curves({ label, table, runs }: { label: string; table: Table; runs: Series[] }) {
  const floor = useRef(0); // of a log scale that holds zeros
  const middles = table.firsts.map((first, at) => (first + table.lasts[at]) / 2);
  const broken =
    table.broken?.map((columns) => columns.flatMap((at) => middles[at] ?? [])) ??
    runs.map((run) => middles.filter((_, at) => isBroken(run, at)));
  const hasBands = table.isPooled;
  const make = (): [Partial<uPlot.Options>, uPlot.AlignedData] => {
    const lines = runs.flatMap((run, at) =>
      (hasBands ? [run.high, run.low] : [run.high]).map((values) => ({ at, values })),
    );
    const all = lines.flatMap(({ values }) => [...values].filter(Number.isFinite));
    const [low, high] = extent(all);
    const y =
      low >= 0 && high > 20 * extent(all.filter(Boolean))[0] ? logScale(all, 14) : undefined;
    floor.current = y && !low ? y.range[0] / 10 : 0;
    if (y && !low) y.range[0] = floor.current;
    // uPlot breaks a line at null, and draws it on across undefined.
    const drawn = lines.map(({ at, values }) =>
      Array.from(values, (value, column) => {
        if (isBroken(runs[at], column) || runs[at].states?.[column] === GAP) return null;
        return Number.isNaN(value) ? undefined : Math.max(value, y?.range[0] ?? value);
      }),
    );
    const series = lines.map(({ at, values }, line) => ({
      stroke: colour(RUNS[at]),
      width: hasBands ? 1 : 1.5,
      dash: at ? [5, 3] : undefined,
      points:
        values.filter(Number.isFinite).length < FEW_POINTS
          ? { show: true }
          : { show: false, filter: () => lonePoints(drawn[line]) },
    }));
    const bands = (hasBands ? runs : []).map((_, at) => ({
      series: [2 * at + 1, 2 * at + 2] as [number, number],
      fill: `${colour(RUNS[at])}55`,
    }));
    const [first, last] = table.stretch;
    const range: [number, number] = first < last ? [first, last] : [first - 1, last + 1];
    const options = {
      series: [{}, ...series],
      bands,
      scales: { x: { range }, y: y ?? (low || high ? {} : { range: [0, 1] as [number, number] }) },
      padding: [22, 20, 0, 0] as uPlot.Padding,
      hooks: { draw: [(plot: uPlot) => drawMarks(plot, broken)] },
    };
    return [options, [middles, ...drawn]];
  };
  return (
    <>
      <Plot
        label={label}
        height={180}
        make={make}
        inputs={[table, runs]}
        zoom={(from, to) => go({ from: Math.max(from, 0), to })}
        y={(value, digits) => figure(value > 0 && value < 2 * floor.current ? 0 : value, digits)}
        describe={(column) => describe(table, column, runs)}
      />
      <p class="controls keys">
        {runs.length > 1 && RUNS.map((name) => <Key colour={`line ${name}`}>{name}</Key>)}
        {broken[0].length > 0 && <Key colour={BROKEN[0]}>NaN or Inf</Key>}
        {broken[1]?.length > 0 && <Key colour={BROKEN[1]}>NaN or Inf in the reference</Key>}
        {hasBands && (
          <small>
            A point spans the values of several steps.
            {!index.isServed && " This file has each step only near the first findings."}
          </small>
        )}
      </p>
    </>
  );
}

// Between two breaks, a single value makes no line.
function lonePoints(values: (number | null | undefined)[]): number[] {
  const places = [...values.keys()].filter((at) => values[at] !== undefined);
  const isValue = (turn: number) => typeof values[places[turn]] === "number";
  return places.filter((_, turn) => isValue(turn) && !isValue(turn - 1) && !isValue(turn + 1));
}

function drawMarks(plot: uPlot, broken: number[][]) {
  const { ctx, bbox } = plot;
  const across = (step: number) => plot.valToPos(step, "x", true);
  const isShown = (step: number) =>
    across(step) >= bbox.left - 1 && across(step) <= bbox.left + bbox.width + 1;
  const font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  ctx.save();
  Object.assign(ctx, { font, textBaseline: "top", textAlign: "left" });
  ctx.fillStyle = colour("cause");
  let free = 0;
  for (const { step, kind } of findings()
    .filter((each) => isShown(each.step))
    .sort((a, b) => a.step - b.step)) {
    const name = kind === "parting" ? "diverged" : kind;
    const width = ctx.measureText(name).width;
    const left = Math.min(across(step) - width / 2, bbox.left + bbox.width - width);
    for (let top = bbox.top - 4; top < bbox.top + bbox.height; top += 6 * devicePixelRatio) {
      ctx.fillRect(across(step), top, devicePixelRatio, 3 * devicePixelRatio);
    }
    if (left >= free) ctx.fillText(name, left, 2 * devicePixelRatio);
    free = Math.max(free, left + width + 6);
  }
  const size = 6 * devicePixelRatio;
  for (const [run, steps] of broken.entries()) {
    ctx.fillStyle = colour(BROKEN[run]);
    for (const step of steps.filter(isShown)) {
      ctx.fillRect(across(step) - size / 2, bbox.top + run * size, size, size);
    }
  }
  ctx.restore();
}
