// Tables of series by step, as viewer/trends.py writes them.
import { index as anyIndex, floatsOf, type Index, load } from "../data";
import { count, toldApart } from "../format";

export interface Incident {
  step: number;
  rank: number;
  name: string;
  kind: string;
  reason: string;
  measure: number | null; // the group that shows it, if one does
  row: string;
}

interface TrendsIndex extends Index {
  culprit: Incident | null;
  incidents: Incident[];
  incidentCount: number;
  ranks: number[];
  comparedRanks: number[];
  groups: [kind: string, metric: string, isNumber: boolean][];
  statistics: string[];
  stretches: Stretch[];
}

export const index = anyIndex as TrendsIndex;

export const findings = () => [...(index.culprit ? [index.culprit] : []), ...index.incidents];

export type Stretch = [first: number, last: number];

// By column, the least and the greatest value of its steps. NaN: not measured. Infinity: NaN or Inf.
export interface Series {
  low: Float32Array;
  high: Float32Array;
}

export interface Table {
  stretch: Stretch;
  firsts: number[]; // the steps that each column stands for
  lasts: number[];
  rows: Map<string, Series[]>; // by name: the suspect's, then the reference's
  note?: string;
}

interface Written extends Pick<Table, "firsts" | "lasts" | "note"> {
  names: string[];
  runs: string[][];
}

// A file has some stretches only. The narrowest that holds the one asked for is cut to it.
export async function loadTable(
  kind: "table" | "distances",
  rank: number,
  [first, last]: Stretch,
  measure: number[] = [],
): Promise<Table> {
  const { stretches } = index;
  const holding = stretches.findLast(([from, to]) => from <= first && last <= to) ?? stretches[0];
  const key = [kind, rank, ...(index.isServed ? [first, last] : holding), ...measure].join("/");
  const { firsts, lasts, names, runs, note } = await load<Written>(key);
  const start = lasts.findLastIndex((step) => step < first) + 1;
  const end = Math.max(firsts.findLastIndex((step) => step <= last) + 1, start);
  const floats = runs.map((ends) => ends.map(floatsOf));
  const seriesOf = (row: number) =>
    floats.map((ends) => {
      const [low, high = low] = ends.map((all) =>
        all.subarray(row * firsts.length + start, row * firsts.length + end),
      );
      return { low, high };
    });
  return {
    stretch: [Math.min(first, firsts[start] ?? first), Math.max(last, lasts[end - 1] ?? last)],
    firsts: firsts.slice(start, end),
    lasts: lasts.slice(start, end),
    rows: new Map(names.map((name, row) => [name, seriesOf(row)])),
    note,
  };
}

export function blank({ firsts }: Table): Series {
  const values = new Float32Array(firsts.length).fill(Number.NaN);
  return { low: values, high: values };
}

export const isBroken = ({ low, high }: Series, column: number) =>
  low[column] === Infinity || high[column] === Infinity;

export const isPooled = ({ firsts, lasts }: Table) => firsts.some((step, at) => step !== lasts[at]);

// As in "steps 328 to 335: 0.51 to 212; reference 0.49 to 0.55".
export function describe(table: Table, column: number, series: Series[], other = "reference") {
  const [first, last] = [table.firsts[column], table.lasts[column]];
  if (first === undefined) return "";
  const texts = toldApart(series.flatMap(({ low, high }) => [low[column], high[column]]));
  const values = series.map((each, at) => {
    const [low, high] = texts.slice(2 * at);
    if (isBroken(each, column)) return "NaN or Inf";
    return low === high ? low || "not measured" : `${low} to ${high}`;
  });
  const steps = first === last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`;
  return `${steps}: ${values.join(`; ${other} `)}`;
}
