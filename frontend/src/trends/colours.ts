// The cells of heat maps. A ratio or a logarithm would lose a sign, so signed values have scales
// of their own.
import { extent, figure } from "../format";
import type { Scale } from "../parts/HeatMap";
import { isBroken, type Series } from "./model";

export interface Cells {
  values: Float32Array; // shares of the scale, or what HeatMap takes for NaN and for nothing
  scale: Scale;
}

const hasNegative = (rows: Series[]) => rows.some(({ low }) => low.some((value) => value < 0));

export function median(values: ArrayLike<number>): number {
  const known = Float64Array.from(values).filter(Number.isFinite).sort();
  return known[known.length >> 1] ?? Number.NaN;
}

// A column of several steps has the colour of the one that is farthest from the scale's middle.
function cells(
  rows: Series[],
  share: (value: number, row: number, column: number, end: "low" | "high") => number,
  ends: [string, string],
  hasTwoSides = true,
): Cells {
  const columns = rows[0].high.length;
  const values = new Float32Array(rows.length * columns).map((_, cell) => {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const { low, high } = rows[row];
    if (isBroken(rows[row], column)) return Infinity;
    const [a, b] = [
      share(low[column], row, column, "low"),
      share(high[column], row, column, "high"),
    ];
    return Math.min(Math.max(Math.abs(a) > Math.abs(b) ? a : b, -1), 1);
  });
  return { values, scale: { share: (value) => value, ends, hasTwoSides } };
}

const ratio = (value: number, usual: number, reach: number) =>
  value === usual ? 0 : Math.log(value / usual) / Math.log(reach);

const ratioEnds = (reach: number, of: string): [string, string] => [
  `1/${figure(reach, 2)}`,
  `${figure(reach, 2)} times ${of}`,
];

export function bySize(rows: Series[]): Cells {
  const sizes = rows.flatMap(({ low, high }) => [...low, ...high].map((x) => Math.abs(x) || null));
  const [least, most] = extent(sizes);
  const share = (value: number) =>
    value &&
    Math.sign(value) *
      (most > least ? Math.log(Math.abs(value) / least) / Math.log(most / least) : 1);
  const unlessEmpty = (value: number) => (Number.isNaN(value) ? value : share(value));
  if (least > most) return cells(rows, unlessEmpty, ["0", "0"], false);
  const isSigned = hasNegative(rows);
  const start = figure(isSigned ? -most : least, 2);
  return cells(rows, unlessEmpty, [start, `${figure(most, 2)}, on a log scale`], isSigned);
}

export function againstMedian(rows: Series[]): Cells {
  if (!hasNegative(rows)) {
    const usual = rows.map(({ low, high }) => median([...low, ...high].filter(Boolean)) || 0);
    return cells(rows, (value, row) => ratio(value, usual[row], 30), ratioEnds(30, "its median"));
  }
  const usual = rows.map(({ low, high }) => median([...low, ...high]));
  const reach = rows.map(({ low, high }, row) =>
    extent([...low, ...high].map((value) => Math.abs(value - usual[row]))),
  );
  const share = (value: number, row: number) => (value - usual[row]) / (reach[row][1] || 1);
  return cells(rows, share, ["farthest below", "farthest above its median"]);
}

// Each row against its counterpart, up to `reach` times more or less.
export function against(rows: Series[], others: Series[], of: string, reach = 4): Cells {
  const isSigned = hasNegative([...rows, ...others]);
  const share = (value: number, row: number, column: number, end: "low" | "high") => {
    const usual = others[row][end][column];
    if (!isSigned) return ratio(value, usual, reach);
    return value === usual ? 0 : (value - usual) / Math.max(Math.abs(value), Math.abs(usual));
  };
  const ends: [string, string] = isSigned ? ["below", `above ${of}`] : ratioEnds(reach, of);
  return cells(rows, share, ends);
}

// A NaN shows even in a step that the other run has not measured.
export function withBroken({ values, scale }: Cells, ours: Series[], theirs: Series[]): Cells {
  const columns = theirs[0].high.length;
  const marked = values.map((value, cell) => {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    if (isBroken(ours[row], column)) return Infinity;
    return isBroken(theirs[row], column) ? -Infinity : value;
  });
  return { values: marked, scale };
}

// Replicas differ by far less than ranks with other data do, so the scale narrows to show it.
export function reachOf(rows: Series[], usual: Series): number {
  const ratios = rows.flatMap((row) =>
    (["low", "high"] as const).flatMap((end) =>
      Array.from(row[end], (value, at) => Math.max(value / usual[end][at], usual[end][at] / value)),
    ),
  );
  const largest = extent(ratios)[1];
  return largest > 1 && largest < 1.1 ? largest : 4;
}
