// Heat maps of layers and of ranks, by step.
import { useMemo } from "preact/hooks";
import { count } from "../format";
import { Card, Pending } from "../parts/frame";
import { HeatMap } from "../parts/HeatMap";
import { useHeld } from "../parts/steady";
import { against, againstMedian, bySize, median, reachOf, withBroken } from "./colours";
import { onEvenAxis } from "./evenAxis";
import {
  blank,
  describe,
  index,
  isBroken,
  loadTable,
  type Series,
  type Stretch,
  type Table,
} from "./model";

const MOST_RANKS = 64; // those with findings come first

export function ByLayer(props: {
  table: Table;
  names: string[];
  name: string;
  mode: string;
  pick: (name: string) => void;
}) {
  const { table, names, mode } = props;
  const shared = mode === "reference" ? table.shared : undefined;
  const { drawn, columnAt } = useMemo(() => {
    const sidesOf = (rows: Table["rows"]) =>
      [0, 1].map((run) => names.map((name) => (rows.get(name) as Series[])[run]));
    const [ours, theirs] = sidesOf(table.rows);
    const [left, right] = sidesOf(shared ?? table.rows);
    const cells =
      mode === "reference"
        ? withBroken(against(left, right, "the reference's"), ours, theirs)
        : (mode === "size" ? bySize : againstMedian)(ours);
    return onEvenAxis(table, cells, left[0].states);
  }, [table, names, mode]);
  const describeCell = (row: number, cell: number) => {
    const [name, column] = [names[row], columnAt(row, cell)];
    const [own, both] = [table.rows.get(name) as Series[], shared?.get(name)];
    const isCompared = both && !Number.isNaN(both[0].high[column]);
    if (!isCompared || own.some((run) => isBroken(run, column))) {
      return `${name}, ${describe(table, column, own)}`;
    }
    const limit = table.isPooled ? ", where both measured" : "";
    return `${name}, ${describe(table, column, both)}${limit}`;
  };
  const chosen = names.indexOf(props.name);
  return (
    <HeatMap
      label="Layer by step"
      {...drawn}
      height={names.length > 40 ? 360 : 12 * Math.max(names.length, 25)}
      names={names}
      chosen={chosen < 0 ? undefined : chosen}
      pick={(row) => props.pick(names[row])}
      describe={describeCell}
    />
  );
}

export function ByRank(props: {
  measure: number[];
  name: string;
  rank: number;
  stretch: Stretch;
  pick: (rank: number) => void;
}) {
  const state = useHeld(`${props.measure}/${props.stretch}`, async () => {
    const ranks = index.ranks.slice(0, MOST_RANKS).sort((a, b) => a - b);
    const loaded = await Promise.allSettled(
      ranks.map(async (rank) => ({
        rank,
        ...(await loadTable("table", rank, props.stretch, props.measure)),
      })),
    );
    const tables = loaded.flatMap((each) => (each.status === "fulfilled" ? [each.value] : []));
    if (!tables.length) throw (loaded[0] as PromiseRejectedResult).reason;
    return tables;
  });
  const tables = state.data ?? [];
  const ranks = tables.map(({ rank }) => rank);
  const drawn = useMemo(() => {
    if (!tables[0]?.firsts.length) return null;
    const rows = tables.map((table) => table.rows.get(props.name)?.[0] ?? blank(table));
    // Two ranks have no median between them, so they are held against the one without a finding.
    const sound = Math.max(
      ranks.findIndex((rank) => rank !== index.culprit?.rank),
      0,
    );
    const among = rows.length > 2 ? rows : [rows[sound]];
    const [low, high] = (["low", "high"] as const).map((end) =>
      rows[0][end].map((_, at) => median(among.map((row) => row[end][at]))),
    );
    const usual = { low, high };
    const of = rows.length > 2 ? "the ranks' median" : `rank ${ranks[sound]}`;
    // Where the others hold NaN, a rank that does not must still be seen as measured.
    const others = rows.map((row) => ({
      low: low.map((value, at) => (Number.isNaN(value) ? row.low[at] : value)),
      high: high.map((value, at) => (Number.isNaN(value) ? row.high[at] : value)),
    }));
    const cells = against(rows, others, of, reachOf(rows, usual));
    return { rows, usual, even: onEvenAxis(tables[0], cells) };
  }, [state.data, props.name]);
  const faulty = ranks.indexOf(index.culprit?.rank ?? -1);
  const part = state.data && ranks.length < index.ranks.length;
  return (
    <Card
      title="Rank by step"
      class="ranks"
      tools={
        part && (
          <small>
            {ranks.length} of {count(index.ranks.length)} ranks
          </small>
        )
      }
    >
      {drawn ? (
        <div aria-busy={state.isStale}>
          <HeatMap
            label="Rank by step"
            {...drawn.even.drawn}
            height={160}
            names={ranks.map((rank) => `rank ${rank}`)}
            chosen={ranks.includes(props.rank) ? ranks.indexOf(props.rank) : undefined}
            marks={faulty < 0 ? [] : [[faulty, `rank ${ranks[faulty]}`]]}
            pick={(row) => props.pick(ranks[row])}
            describe={(row, cell) => {
              const column = drawn.even.columnAt(row, cell);
              const series = ranks.length > 2 ? [drawn.rows[row], drawn.usual] : [drawn.rows[row]];
              return `rank ${ranks[row]}, ${describe(tables[0], column, series, "median")}`;
            }}
          />
        </div>
      ) : (
        <Pending state={state} />
      )}
    </Card>
  );
}
