// A report's lines and its table, as viewer/reports.py writes them.
import { useMemo } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { useData } from "../data";
import { count, counted, figure, holds } from "../format";
import { Button, Card, Empty, focusSearch, Page, Pending, Search, Verdict } from "../parts/frame";
import { Action } from "../parts/steady";
import { Wrapped } from "../parts/Wrapped";
import "./report.css";

type Cell = string | number | boolean | null;

interface Rows {
  columns: string[];
  numeric: boolean[]; // such a column has NaN and infinities as text
  rows: Cell[][];
}

const PAGE = 200;
const LONG_TEXT = 30; // characters
const byAlphabet = new Intl.Collator("en", { numeric: true }).compare;
const isEmpty = (cell: Cell) => cell === null || cell === "";

export function ReportView() {
  const state = useData<Rows>("rows");
  useKeys({ "/": focusSearch });
  return (
    <Page>
      <Verdict />
      {state.data ? (
        state.data.rows.length > 0 && <Table {...state.data} />
      ) : (
        <Pending state={state} />
      )}
    </Page>
  );
}

function Table({ columns, numeric, rows }: Rows) {
  const address = useAddress();
  const query = address.text("q") ?? "";
  const sort = columns.indexOf(address.text("sort") ?? "");
  const isReversed = address.text("reversed") !== undefined;
  const isFalling = numeric[sort] !== isReversed; // the largest errors come first, and names from A
  const used = useMemo(
    () => [...columns.keys()].filter((at) => !rows.every((row) => isEmpty(row[at]))),
    [rows],
  );
  const found = useMemo(() => {
    const kept = rows.filter((row) => holds(row.join(" "), query));
    const order = ordering(numeric[sort], isFalling);
    return sort < 0 ? kept : kept.sort((a, b) => order(a[sort], b[sort]));
  }, [rows, query, sort, isFalling]);
  const first = Math.min(address.number("from") ?? 0, Math.max(found.length - 1, 0));
  const classOf = (at: number) => {
    if (numeric[at]) return "number";
    return rows.some((row) => String(row[at]).length > LONG_TEXT) ? "prose" : "";
  };
  const classes = useMemo(() => columns.map((_, at) => classOf(at)), [rows]);
  // One way, the other way, and as the report has them.
  const sortBy = (at: number) =>
    go({
      sort: at === sort && isReversed ? null : columns[at],
      reversed: at === sort && !isReversed ? 1 : null,
      from: null,
    });
  const tools = (
    <>
      {found.length > PAGE && (
        <>
          <Action isOff={!first} press={() => go({ from: Math.max(first - PAGE, 0) })}>
            Earlier
          </Action>
          {count(first + 1)} to {count(Math.min(first + PAGE, found.length))}
          <Action isOff={first + PAGE >= found.length} press={() => go({ from: first + PAGE })}>
            Later
          </Action>
        </>
      )}
      <Search label="Filter rows" value={query} type={(q) => go({ q, from: null }, true)} />
    </>
  );
  const some = found.length < rows.length ? `${count(found.length)} of ` : "";
  return (
    <Card title={some + counted(rows.length, "row")} tools={tools}>
      <div class="scrolls">
        <table class="report">
          <thead>
            <tr>
              {used.map((at) => (
                <th
                  class={classes[at]}
                  aria-sort={at !== sort ? undefined : isFalling ? "descending" : "ascending"}
                >
                  <Button class="bare" press={() => sortBy(at)}>
                    {columns[at].replaceAll("_", " ")}
                  </Button>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {found.slice(first, first + PAGE).map((row) => (
              <tr>
                {used.map((at) => (
                  <td class={classes[at]}>
                    {classes[at] === "prose" ? <Wrapped text={text(row[at])} /> : text(row[at])}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
        {!found.length && <Empty>No row holds that.</Empty>}
      </div>
    </Card>
  );
}

function text(cell: Cell): string {
  if (typeof cell !== "number") return String(cell ?? "");
  if (Number.isSafeInteger(cell)) return count(cell);
  // It is not rounded to 1, but a column has no room for the digits that tell it from 1.
  return Math.abs(Math.abs(cell) - 1) < 1e-7 ? `≈${Math.sign(cell)}` : figure(cell);
}

// Empty cells come last either way. NaN counts as larger than any number.
function ordering(isNumeric: boolean, isFalling: boolean) {
  const size = (cell: Cell) =>
    typeof cell === "number" ? cell : cell === "-inf" ? -Infinity : Infinity;
  return (a: Cell, b: Cell): number => {
    if (isEmpty(a) || isEmpty(b)) return Number(isEmpty(a)) - Number(isEmpty(b));
    const order = isNumeric ? size(a) - size(b) || 0 : byAlphabet(String(a), String(b));
    return isFalling ? -order : order;
  };
}
