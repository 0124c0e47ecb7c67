import { useMemo, useRef } from "preact/hooks";
import type uPlot from "uplot";
import { useResult } from "../data";
import { count, extent, figure } from "../format";
import { Card, Pending } from "../parts/frame";
import { HeatMap } from "../parts/HeatMap";
import { line, logScale, Plot } from "../parts/Plot";
import { colour } from "../parts/theme";
import {
  cut,
  index,
  loadTable,
  medianSize,
  ratioScale,
  rowOf,
  sizeScale,
  stacked,
  type Table,
} from "./model";

const MOST_RANKS = 64;

const ticksOf = (steps: number[]) => (column: number) =>
  `${column ? "" : "step "}${count(steps[column])}`;

export function ByLayer(props: {
  table: Table;
  names: string[];
  name: string;
  mode: string;
  pick: (name: string) => void;
}) {
  const { table, names, mode } = props;
  const columns = table.steps.length;
  const [values, scale] = useMemo(() => {
    const rows = names.map((name) => rowOf(table, name));
    const all = stacked(rows);
    if (mode === "size") return [all, sizeScale(all)] as const;
    if (mode === "reference") {
      const theirs = stacked(names.map((name) => rowOf(table, name, 1)));
      const known = all.map((value, cell) => (Number.isNaN(theirs[cell]) ? Number.NaN : value));
      return [known, ratioScale((cell) => theirs[cell], 4, "the reference's")] as const;
    }
    const medians = rows.map(medianSize);
    return [
      all,
      ratioScale((cell) => medians[Math.floor(cell / columns)], 30, "its median"),
    ] as const;
  }, [table, names, mode]);
  const chosen = names.indexOf(props.name);
  return (
    <HeatMap
      label="Layer by step"
      values={values}
      columns={columns}
      scale={scale}
      height={names.length > 40 ? 360 : 12 * Math.max(names.length, 25)}
      names={names}
      tick={ticksOf(table.steps)}
      chosen={chosen < 0 ? undefined : chosen}
      pick={(row) => props.pick(names[row])}
      describe={(row, column) =>
        `${names[row]}, step ${count(table.steps[column])}: ${figure(values[row * columns + column]) || "not measured"}`
      }
    />
  );
}

export function ByRank(props: {
  rest: string;
  name: string;
  rank: number;
  stretch: [number, number];
  pick: (rank: number) => void;
}) {
  const ranks = useMemo(() => index.ranks.slice(0, MOST_RANKS).sort((a, b) => a - b), []);
  const state = useResult(`${props.rest}/${props.stretch}`, async () => {
    const loaded = await Promise.allSettled(ranks.map((rank) => loadTable(rank, props.rest)));
    return loaded.flatMap((each, at) =>
      each.status === "fulfilled"
        ? [{ rank: ranks[at], ...cut(each.value, ...props.stretch) }]
        : [],
    );
  });
  const drawn = useMemo(() => {
    if (!state.data?.length) return null;
    const rows = state.data.map((table) => rowOf(table, props.name));
    const { steps } = state.data[0];
    // Two ranks have no median between them, so the first is the measure.
    const medians = steps.map((_, at) =>
      rows.length > 2 ? medianSize(rows.map((row) => row[at])) : rows[0][at],
    );
    const of = rows.length > 2 ? "the ranks' median" : `rank ${state.data[0].rank}`;
    return {
      steps,
      values: stacked(rows),
      scale: ratioScale((cell) => medians[cell % steps.length], 4, of),
    };
  }, [state.data, props.name]);
  const shown = state.data?.map(({ rank }) => rank) ?? [];
  const part =
    state.data &&
    shown.length < index.ranks.length &&
    `${shown.length} of ${count(index.ranks.length)} ranks`;
  return (
    <Card
      title="Rank by step"
      tools={<small>{[props.name, part].filter(Boolean).join(", ")}</small>}
    >
      {drawn ? (
        <HeatMap
          label="Rank by step"
          {...drawn}
          columns={drawn.steps.length}
          height={200}
          names={shown.map((rank) => `rank ${rank}`)}
          tick={ticksOf(drawn.steps)}
          chosen={shown.includes(props.rank) ? shown.indexOf(props.rank) : undefined}
          pick={(row) => props.pick(shown[row])}
          describe={(row, column) =>
            `rank ${shown[row]}, step ${count(drawn.steps[column])}: ${figure(drawn.values[row * drawn.steps.length + column]) || "not measured"}`
          }
        />
      ) : (
        <Pending state={state} />
      )}
    </Card>
  );
}

export function Curves(props: {
  label: string;
  steps: number[];
  curves: ArrayLike<number>[];
  names: string[];
  inputs: unknown[];
  zoom?: (first: number, last: number) => void;
}) {
  const floor = useRef(0); // of a log scale that holds zeros
  const make = (): [Partial<uPlot.Options>, uPlot.AlignedData] => {
    const curves = props.curves.map((own) =>
      Array.from(own, (value) => (Number.isFinite(value) ? value : null)),
    );
    const [low, high] = extent(curves.flat());
    const smallest = extent(curves.flat().filter(Boolean))[0];
    const y = low >= 0 && high > 20 * smallest ? logScale(curves.flat(), 14) : undefined;
    floor.current = y && !low ? y.range[0] / 10 : 0;
    if (y && !low) y.range[0] = floor.current;
    const broken = props.steps.filter((_, at) => props.curves[0][at] === Infinity);
    const series = props.names.map((name, at) => ({
      ...line(name, at ? "reference" : "suspect", figure, at ? [5, 3] : undefined),
      points: { show: props.steps.length < 30 },
      value: (_plot: uPlot, _drawn: number, _series: number, column: number | null) =>
        figure(props.curves[at][column ?? -1]),
    }));
    const options = {
      series: [{ label: "step" }, ...series],
      scales: { y: y ?? {} },
      legend: { show: true },
      padding: [22, 14, 0, 0] as uPlot.Padding,
      hooks: { draw: [(plot: uPlot) => drawMarks(plot, broken)] },
    };
    // On a log scale, a zero stands on the floor.
    const drawn = curves.map((own) =>
      own.map((value) => (y && value !== null ? Math.max(value, y.range[0]) : value)),
    );
    return [options, [props.steps, ...drawn]];
  };
  return (
    <Plot
      label={props.label}
      height={200}
      make={make}
      inputs={props.inputs}
      zoom={props.zoom}
      y={(value) => figure(value > 0 && value < 2 * floor.current ? 0 : value)}
    />
  );
}

function drawMarks(plot: uPlot, broken: number[]) {
  const { ctx, bbox } = plot;
  const across = (step: number) => plot.valToPos(step, "x", true);
  const isShown = (step: number) =>
    across(step) >= bbox.left && across(step) <= bbox.left + bbox.width + 1;
  const font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  ctx.save();
  Object.assign(ctx, { font, textBaseline: "top", fillStyle: colour("broken") });
  for (const step of broken.filter(isShown)) {
    ctx.fillRect(
      across(step) - devicePixelRatio,
      bbox.top,
      3 * devicePixelRatio,
      5 * devicePixelRatio,
    );
  }
  ctx.fillStyle = colour("cause");
  let free = 0;
  const marked = [...(index.culprit ? [index.culprit] : []), ...index.incidents];
  for (const { step, kind } of marked
    .filter((each) => isShown(each.step))
    .sort((a, b) => a.step - b.step)) {
    const width = ctx.measureText(kind).width;
    const left = Math.min(across(step) - width / 2, bbox.left + bbox.width - width);
    for (let top = bbox.top - 4; top < bbox.top + bbox.height; top += 6 * devicePixelRatio) {
      ctx.fillRect(across(step), top, devicePixelRatio, 3 * devicePixelRatio);
    }
    ctx.textAlign = "left";
    if (left >= free) ctx.fillText(kind, left, 2 * devicePixelRatio);
    free = Math.max(free, left + width + 6);
  }
  ctx.restore();
}
