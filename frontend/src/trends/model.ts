// Tables of series by step, as viewer/trends.py writes them, and the scales that colour them.
import { index as anyIndex, floatsOf, type Index, load } from "../data";
import { extent, figure } from "../format";
import type { Scale } from "../parts/HeatMap";

export interface Incident {
  step: number;
  rank: number;
  name: string;
  op: string;
  micro_batch: number;
  kind: string;
  reason: string;
}

interface TrendsIndex extends Index {
  culprit: Incident | null;
  incidents: Incident[];
  distances: [number, number | string][];
  ranks: number[];
  groups: [kind: string, metric: string][];
  statistics: string[];
  stretches: [number, number][];
}

export const index = anyIndex as TrendsIndex;

export interface Table {
  steps: number[];
  names: string[];
  runs: Float32Array[]; // the suspect, then the reference
}

export async function loadTable(rank: number, rest: string): Promise<Table> {
  type Written = { steps: number[]; names: [string, number | null][]; runs: string[] };
  const { steps, names, runs } = await load<Written>(`table/${rank}/${rest}`);
  const label = ([name, micro]: [string, number | null]) => (micro ? `${name} #${micro}` : name);
  return { steps, names: names.map(label), runs: runs.map(floatsOf) };
}

export function rowOf({ steps, names, runs }: Table, name: string, run = 0): Float32Array {
  const start = names.indexOf(name) * steps.length;
  if (start < 0) return new Float32Array(steps.length).fill(Number.NaN);
  return runs[run].subarray(start, start + steps.length);
}

export function stacked(rows: Float32Array[]): Float32Array {
  const all = new Float32Array(rows.length * (rows[0]?.length ?? 0));
  for (const [at, row] of rows.entries()) all.set(row, at * row.length);
  return all;
}

export function medianSize(values: ArrayLike<number>): number {
  const sizes = Float32Array.from(values, Math.abs).filter((size) => size > 0 && size < Infinity);
  return sizes.sort()[sizes.length >> 1] ?? 0;
}

// How many times `usual` a value is, up to `reach` times more or less.
export function ratioScale(usual: (cell: number) => number, reach: number, of: string): Scale {
  return {
    share: (value, cell) => Math.log(Math.abs(value / usual(cell))) / Math.log(reach),
    ends: [`1/${reach}`, `${reach} times ${of}`],
    hasTwoSides: true,
  };
}

export function sizeScale(values: Float32Array): Scale {
  const [low, high] = extent(values.map((value) => Math.abs(value) || Number.NaN));
  return {
    share: (value) => Math.max(Math.log(Math.abs(value) / low) / Math.log(high / low), 0),
    ends: low > high ? ["0", "0"] : [figure(low, 2), `${figure(high, 2)}, on a log scale`],
  };
}

export function cut(table: Table, first: number, last: number): Table {
  const { steps, names, runs } = table;
  const start = Math.max(
    steps.findLastIndex((step) => step <= first),
    0,
  );
  const end = steps.findLastIndex((step) => step <= last) + 1;
  const within = (all: Float32Array) =>
    stacked(
      names.map((_, row) =>
        all.subarray(row * steps.length + start, row * steps.length + Math.max(end, start)),
      ),
    );
  return { names, steps: steps.slice(start, end), runs: runs.map(within) };
}
