import { useMemo } from "preact/hooks";
import { go, useAddress, useKeys } from "./address";
import { useData } from "./data";
import { count, counted, figure } from "./format";
import { Button, Card, focusSearch, Page, Pending, Search, Verdict } from "./parts/frame";

type Cell = string | number | boolean | null;
const PAGE = 200;
const LONG_TEXT = 50; // characters

export function ReportView() {
  const state = useData<{ columns: string[]; rows: Cell[][] }>("rows");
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

function Table({ columns, rows }: { columns: string[]; rows: Cell[][] }) {
  const address = useAddress();
  const [query, sort] = [address.text("q") ?? "", address.number("sort")];
  const used = useMemo(
    () =>
      [...columns.keys()].filter((at) => rows.some((row) => row[at] !== null && row[at] !== "")),
    [rows],
  );
  const found = useMemo(() => {
    const kept = rows.filter((row) => row.join(" ").toLowerCase().includes(query.toLowerCase()));
    return sort === undefined ? kept : kept.sort((a, b) => order(a[sort], b[sort]));
  }, [rows, query, sort]);
  const first = Math.min(address.number("from") ?? 0, Math.max(found.length - 1, 0));
  const classOf = (at: number) => {
    if (rows.some((row) => String(row[at]).length > LONG_TEXT)) return "prose";
    return rows.some((row) => typeof row[at] === "number") ? "number" : "";
  };
  const classes = useMemo(() => columns.map((_, at) => classOf(at)), [rows]);
  const tools = (
    <>
      {first > 0 && <Button press={() => go({ from: Math.max(first - PAGE, 0) })}>Earlier</Button>}
      {found.length > PAGE &&
        `${count(first + 1)} to ${count(Math.min(first + PAGE, found.length))}`}
      {first + PAGE < found.length && (
        <Button press={() => go({ from: first + PAGE })}>Later</Button>
      )}
      <Search label="Filter rows" value={query} type={(q) => go({ q, from: null }, true)} />
    </>
  );
  return (
    <Card title={counted(found.length, "row")} tools={tools}>
      <div class="scrolls">
        <table class="report">
          <thead>
            <tr>
              {used.map((at) => (
                <th class={classes[at]}>
                  <Button
                    class="bare"
                    press={() => go({ sort: at === sort ? null : at, from: null })}
                  >
                    {columns[at].replaceAll("_", " ")} {at === sort && "▾"}
                  </Button>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {found.slice(first, first + PAGE).map((row) => (
              <tr>
                {used.map((at) => (
                  <td class={classes[at]}>{text(row[at])}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </Card>
  );
}

function text(cell: Cell): string {
  if (typeof cell === "number") return Number.isInteger(cell) ? count(cell) : figure(cell);
  return String(cell ?? "");
}

// The largest numbers first, texts by the alphabet, and empty cells last.
function order(a: Cell, b: Cell): number {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  if (typeof a === "number" && typeof b === "number") return b - a;
  return String(a) < String(b) ? -1 : Number(a !== b);
}
