// A monitored run, or two: incidents, heat maps and curves.
import { useMemo } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { count, counted, holds } from "../format";
import {
  Button,
  Card,
  Empty,
  focusSearch,
  Page,
  Pending,
  Search,
  Select,
  Verdict,
} from "../parts/frame";
import { Action, useHeld } from "../parts/steady";
import { Wrapped } from "../parts/Wrapped";
import { Curves } from "./Curves";
import { ByLayer, ByRank } from "./maps";
import {
  findings,
  type Incident,
  index,
  loadTable,
  type Series,
  type Stretch,
  type Table,
} from "./model";

import "./trends.css";

function measureName(group: number): string {
  const [kind, metric] = index.groups[group];
  const own = kind.replaceAll("_", " ").replace(/^value$/, "logged value");
  return metric ? `${own}: ${metric}` : own;
}

export function TrendsView() {
  useKeys({ "/": focusSearch });
  if (index.stretches.length && index.groups.length) return <Trends />;
  return (
    <Page>
      <Verdict />
    </Page>
  );
}

function Trends() {
  const address = useAddress();
  const rank = index.ranks.find((each) => each === address.number("rank")) ?? index.ranks[0];
  const group = Math.min(
    address.number("measure") ?? findings()[0]?.measure ?? 0,
    index.groups.length - 1,
  );
  const isNumber = index.groups[group][2];
  const statistic = Math.max(
    index.statistics.indexOf(isNumber ? "mean" : (address.text("statistic") ?? "")),
    0,
  );
  const [whole] = index.stretches;
  const stretch: Stretch = [
    Math.max(address.number("from") ?? 0, whole[0]),
    Math.min(address.number("to") ?? Infinity, whole[1]),
  ];
  const measure = [group, statistic];
  const state = useHeld(`${rank}/${stretch}/${measure}`, async () => ({
    table: await loadTable("table", rank, stretch, measure),
    title: [
      measureName(group),
      ...(isNumber ? [] : [index.statistics[statistic]]),
      ...(index.ranks.length > 1 ? [`rank ${rank}`] : []),
    ].join(", "),
  }));
  const controls = (
    <>
      <Select
        label="Measure"
        value={group}
        options={index.groups.map((_, at): [number, string] => [at, measureName(at)])}
        pick={(next) => go({ measure: next })}
      />
      {!isNumber && (
        <Select
          label="Statistic"
          value={index.statistics[statistic]}
          options={index.statistics}
          pick={(name) => go({ statistic: name })}
        />
      )}
      <Select
        label="Rank"
        value={rank}
        options={index.ranks.toSorted((a, b) => a - b)}
        pick={(next) => go({ rank: next })}
      />
      <Action isOff={`${stretch}` === `${whole}`} press={() => go({ from: null, to: null })}>
        All steps
      </Action>
    </>
  );
  return (
    <Page controls={controls}>
      <Verdict />
      <div class={index.incidents.length ? "trends" : ""}>
        <div class="trend-charts" aria-busy={state.isStale}>
          {state.data ? (
            <Charts {...state.data} measure={measure} rank={rank} stretch={stretch} />
          ) : (
            <Pending state={state} />
          )}
        </div>
        {index.incidents.length > 0 && <Incidents />}
      </div>
    </Page>
  );
}

function Charts(props: {
  table: Table;
  title: string;
  measure: number[];
  rank: number;
  stretch: Stretch;
}) {
  const { table, rank, stretch } = props;
  const address = useAddress();
  const query = address.text("q") ?? "";
  const all = useMemo(() => [...table.rows.keys()], [table]);
  const names = useMemo(() => all.filter((each) => holds(each, query)), [all, query]);
  const wanted = [address.text("name") ?? findings()[0]?.row, ...findings().map(({ row }) => row)];
  const name = wanted.find((each) => table.rows.has(each)) ?? all[0];
  const isUnseen = findings().some(({ row, measure }) => row === wanted[0] && measure === null);
  const modes: [string, string][] = [
    ["median", "against its median"],
    ["size", "by size"],
  ];
  if (index.paths.length > 1) modes.unshift(["reference", "against the reference"]);
  const mode = modes.find(([key]) => key === address.text("colour"))?.[0] ?? modes[0][0];
  if (!(all.length && table.firsts.length)) return <Empty>This was not measured here.</Empty>;
  const tools = (
    <>
      <Search label="Filter layers" value={query} type={(q) => go({ q: q || null }, true)} />
      <Select label="Colour" value={mode} options={modes} pick={(colour) => go({ colour })} />
    </>
  );
  const hasRanks = index.ranks.length > 1;
  const distances = index.comparedRanks.includes(rank) && (
    <Distances rank={rank} stretch={stretch} />
  );
  return (
    <>
      {isUnseen && name !== wanted[0] && (
        <p class="gap">
          The finding's tensor, <code>{wanted[0]}</code>, was measured in no step, so it has no
          curve.
        </p>
      )}
      <Card title={name} tools={<small>{props.title}. Drag to zoom.</small>} class="curve">
        <Curves label={`Curve of ${name}`} table={table} runs={table.rows.get(name) as Series[]} />
      </Card>
      {hasRanks ? (
        <ByRank {...props} name={name} pick={(next) => go({ rank: next, name }, true)} />
      ) : (
        distances
      )}
      <Card title="Layer by step" tools={tools} class="wide">
        {names.length ? (
          <ByLayer
            table={table}
            names={names}
            name={name}
            mode={mode}
            pick={(next) => go({ name: next }, true)}
          />
        ) : (
          <Empty>No layer has that in its name.</Empty>
        )}
      </Card>
      {hasRanks && distances}
    </>
  );
}

function Distances({ rank, stretch }: { rank: number; stretch: Stretch }) {
  const state = useHeld(`${rank}/${stretch}`, () => loadTable("distances", rank, stretch));
  const table = state.data;
  return (
    <Card title="Largest distance between the runs' gradients" class="distances">
      {table ? (
        <div aria-busy={state.isStale}>
          <Curves
            label="Distance between the runs"
            table={table}
            runs={table.rows.get("distance") as Series[]}
          />
          <p class="gap">{table.note}</p>
        </div>
      ) : (
        <Pending state={state} />
      )}
    </Card>
  );
}

function Incidents() {
  const show = (incident: Incident) => {
    const [, ...closeUps] = index.stretches;
    const near = closeUps.find(([from, to]) => from <= incident.step && incident.step <= to);
    const reach = closeUps.length && (closeUps[0][1] - closeUps[0][0]) >> 1;
    const own = [Math.max(incident.step - reach, 0), incident.step + reach];
    const [from, to] = near ?? (reach && index.isServed ? own : [null, null]);
    const { rank, measure, row } = incident;
    go({ rank, measure, name: row, from, to, statistic: null, q: null });
  };
  const { incidents, incidentCount } = index;
  const some = incidents.length < incidentCount ? `The gravest ${incidents.length} of ` : "";
  return (
    <Card title={some + counted(incidentCount, "incident")} class="incidents">
      {incidents.map((incident) => (
        <Button press={() => show(incident)}>
          <span>
            <b>{incident.kind}</b> step {count(incident.step)}, rank {incident.rank}
          </span>
          <code>
            <Wrapped text={incident.name} />
          </code>
          <small>{incident.reason}</small>
        </Button>
      ))}
    </Card>
  );
}
