// A table's columns may stand for unequal numbers of steps. A heat map's cells do not, so that its
// axis is that of the curves.
import { count, extent } from "../format";
import type { Cells } from "./colours";
import { BETWEEN, type Table } from "./model";

const MOST_CELLS = 800; // a laptop shows each of them

// Of the columns that share a cell, it shows the most unusual.
const weight = (value: number) => (Number.isNaN(value) ? -1 : Math.abs(value));

export function onEvenAxis({ firsts, lasts }: Table, cells: Cells, states: number[] = []) {
  const [start, end] = [firsts[0], lasts[lasts.length - 1]];
  const spacing = extent(firsts.slice(1).map((first, at) => first - firsts[at]))[0];
  const width = Math.max(Math.min(spacing, end - start + 1), (end - start + 1) / MOST_CELLS);
  const cellOf = (step: number) => Math.floor((step - start) / width);
  const columns = cellOf(end) + 1;
  const rows = cells.values.length / firsts.length;
  const values = new Float32Array(rows * columns).fill(Number.NaN);
  const sources = new Int32Array(rows * columns).fill(-1);
  for (let row = 0; row < rows; row++) {
    const own = cells.values.subarray(row * firsts.length);
    // A column reaches up to the next, and on over those that a regular `every` leaves empty.
    const kept = [...firsts.keys()].filter(
      (at) => !(at && states[at] === BETWEEN && Number.isNaN(own[at])),
    );
    kept.forEach((column, turn) => {
      const from = cellOf(firsts[column]);
      const to = turn + 1 < kept.length ? cellOf(firsts[kept[turn + 1]]) : columns;
      for (let at = row * columns + from; at < row * columns + Math.max(to, from + 1); at++) {
        if (sources[at] < 0 || weight(own[column]) > weight(values[at])) {
          values[at] = own[column];
          sources[at] = column;
        }
      }
    });
  }
  const tick = (cell: number) =>
    cell
      ? count(cell === columns - 1 ? end : Math.round(start + cell * width))
      : `step ${count(start)}`;
  return {
    drawn: { values, scale: cells.scale, columns, tick },
    columnAt: (row: number, cell: number) => sources[row * columns + cell],
  };
}
