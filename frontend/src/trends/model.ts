// Tables of series by step, as viewer/trends.py writes them.
import { index as anyIndex, doublesOf, floatsOf, type Index, load } from "../data";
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
  low: Float32Array | Float64Array;
  high: Float32Array | Float64Array;
  states?: number[]; // of the run, whatever the series
}

// As in viewer/step_axis.py. A column between the steps of a regular `every` is no gap.
export const [MEASURED, BETWEEN, GAP] = [0, 1, 2];

export interface Table {
  stretch: Stretch;
  firsts: number[]; // the steps that each column stands for
  lasts: number[];
  isPooled: boolean;
  rows: Map<string, Series[]>; // by name: the suspect's, then the reference's
  shared?: Map<string, Series[]>; // in the steps that both measured, unless those are all
  broken?: number[][]; // of distances: by run, the columns in which it has NaN or Inf
  note?: string;
}

type WrittenRun = { ends: string[]; states: number[] };

interface Written extends Pick<Table, "firsts" | "lasts" | "broken" | "note"> {
  names: string[];
  isPrecise: boolean;
  runs: WrittenRun[];
  shared?: WrittenRun[];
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
  const { firsts, lasts, names, isPrecise, runs, shared, broken, note } = await load<Written>(key);
  const start = lasts.findLastIndex((step) => step < first) + 1;
  const end = Math.max(firsts.findLastIndex((step) => step <= last) + 1, start);
  const rowsOf = (written: WrittenRun[]) => {
    const floats = written.map(({ ends }) =>
      ends.map((x) => (isPrecise ? doublesOf : floatsOf)(x)),
    );
    const states = written.map((run) => run.states.slice(start, end));
    const seriesOf = (row: number) =>
      floats.map((ends, run): Series => {
        const [low, high = low] = ends.map((all) =>
          all.subarray(row * firsts.length + start, row * firsts.length + end),
        );
        return { low, high, states: states[run] };
      });
    return new Map(names.map((name, row) => [name, seriesOf(row)]));
  };
  const isPool = (at: number) =>
    firsts[at] < lasts[at] && runs.some(({ states }) => states[at] === MEASURED);
  return {
    stretch: [Math.min(first, firsts[start] ?? first), Math.max(last, lasts[end - 1] ?? last)],
    firsts: firsts.slice(start, end),
    lasts: lasts.slice(start, end),
    isPooled: [...firsts.keys()].slice(start, end).some(isPool),
    rows: rowsOf(runs),
    shared: shared?.length ? rowsOf(shared) : undefined,
    broken: broken?.map((columns) => columns.map((column) => column - start)),
    note,
  };
}

export function blank({ firsts }: Table): Series {
  const values = new Float32Array(firsts.length).fill(Number.NaN);
  return { low: values, high: values };
}

export const isBroken = ({ low, high }: Series, column: number) =>
  low[column] === Infinity || high[column] === Infinity;

// As in "steps 328 to 335: 0.51 to 212; reference 0.49 to 0.55".
export function describe(table: Table, column: number, series: Series[], other = "reference") {
  const [first, last] = [table.firsts[column], table.lasts[column]];
  if (first === undefined) return "";
  const numbers = series.flatMap(({ low, high }) => [low[column], high[column]]);
  // A count keeps all its digits. In a float32, any large number would look like one.
  const areCounts =
    series[0].high instanceof Float64Array &&
    numbers.every((number) => Number.isSafeInteger(number) || !Number.isFinite(number));
  const texts = toldApart(numbers).map((text, at) =>
    areCounts && Number.isFinite(numbers[at]) ? count(numbers[at]) : text,
  );
  const isTheirs = table.broken?.[1].includes(column) && !table.broken[0].includes(column);
  const values = series.map((each, at) => {
    const [low, high] = texts.slice(2 * at);
    if (isBroken(each, column)) return `NaN or Inf${isTheirs ? " in the reference" : ""}`;
    return low === high ? low || "not measured" : `${low} to ${high}`;
  });
  const steps = first === last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`;
  return `${steps}: ${values.join(`; ${other} `)}`;
}
