// A monitored run, or two: incidents, heat maps and curves.
import { useMemo } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { useResult } from "../data";
import { count, counted } from "../format";
import {
  Button,
  Card,
  Empty,
  focusSearch,
  Key,
  Page,
  Pending,
  Search,
  Select,
  Verdict,
} from "../parts/frame";
import { ByLayer, ByRank, Curves } from "./charts";
import { cut, type Incident, index, loadTable, rowOf, type Table } from "./model";

import "./trends.css";

const hasTwo = index.paths.length > 1;
const groupOf = (incident: Incident | null) =>
  Math.max(
    index.groups.findIndex(([kind, metric]) => kind === incident?.op && !metric),
    0,
  );
const nameOf = ({ name, micro_batch }: Incident) =>
  micro_batch ? `${name} #${micro_batch}` : name;
const words = (name: string) => name.replaceAll("_", " ");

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
    address.number("measure") ?? groupOf(index.culprit),
    index.groups.length - 1,
  );
  const isMetric = Boolean(index.groups[group][1]);
  const statistic = Math.max(
    index.statistics.indexOf(isMetric ? "mean" : (address.text("statistic") ?? "")),
    0,
  );
  const [whole] = index.stretches;
  const [first, last] = [address.number("from") ?? whole[0], address.number("to") ?? whole[1]];
  // A file has some stretches only. The narrowest that holds the one asked for is cut to it.
  const holding = index.stretches.findLast(([from, to]) => from <= first && last <= to) ?? whole;
  const rest = [...(index.isServed ? [first, last] : holding), group, statistic].join("/");
  const state = useResult(`${rank}/${rest}/${first}/${last}`, async () =>
    cut(await loadTable(rank, rest), first, last),
  );
  const controls = (
    <>
      <Select
        label="Measure"
        value={group}
        options={index.groups.map(([kind, metric], at): [number, string] => [
          at,
          words(metric ? `${kind}: ${metric}` : kind),
        ])}
        pick={(measure) => go({ measure })}
      />
      {!isMetric && (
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
    </>
  );
  const isZoomed = first > whole[0] || last < whole[1];
  return (
    <Page controls={controls}>
      <Verdict />
      <div class={index.incidents.length ? "trends" : ""}>
        <div class="column">
          {state.data ? (
            <Charts
              table={state.data}
              rest={rest}
              rank={rank}
              isZoomed={isZoomed}
              stretch={[first, last]}
            />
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
  rest: string;
  rank: number;
  isZoomed: boolean;
  stretch: [number, number];
}) {
  const { table } = props;
  const address = useAddress();
  const query = address.text("q") ?? "";
  const names = useMemo(
    () => table.names.filter((each) => each.toLowerCase().includes(query.toLowerCase())),
    [table, query],
  );
  const wanted = [address.text("name"), index.culprit && nameOf(index.culprit)];
  const name = wanted.find((each) => table.names.includes(each as string)) ?? table.names[0];
  const modes: [string, string][] = [
    ["median", "against its median"],
    ["size", "by size"],
  ];
  if (hasTwo) modes.unshift(["reference", "against the reference"]);
  const mode = modes.find(([key]) => key === address.text("colour"))?.[0] ?? modes[0][0];
  const zoomOut = props.isZoomed && (
    <Button press={() => go({ from: null, to: null })}>All steps</Button>
  );
  if (!(table.names.length && table.steps.length))
    return <Empty>This was not measured here. {zoomOut}</Empty>;
  const tools = (
    <>
      <Search label="Filter layers" value={query} type={(q) => go({ q: q || null }, true)} />
      <Select label="Colour" value={mode} options={modes} pick={(colour) => go({ colour })} />
    </>
  );
  return (
    <>
      <Card title="Layer by step" tools={tools}>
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
      <Card
        title={name}
        tools={
          <>
            {rowOf(table, name).includes(Infinity) && <Key colour="broken">NaN or Inf</Key>}
            {zoomOut || <small>Drag to zoom</small>}
          </>
        }
        class="curve"
      >
        <Curves
          label={`Curve of ${name}`}
          steps={table.steps}
          curves={table.runs.map((_, run) => rowOf(table, name, run))}
          names={hasTwo ? ["suspect", "reference"] : ["value"]}
          inputs={[table, name]}
          zoom={(from, to) => go({ from: Math.max(from, 0), to })}
        />
      </Card>
      {index.ranks.length > 1 && (
        <ByRank
          rest={props.rest}
          name={name}
          rank={props.rank}
          stretch={props.stretch}
          pick={(rank) => go({ rank, name }, true)}
        />
      )}
      {index.distances.length > 1 && (
        <Card title="Largest distance between the runs' gradients">
          <Curves
            label="Distance between the runs"
            steps={index.distances.map(([step]) => step)}
            curves={[
              index.distances.map(([, distance]) =>
                typeof distance === "number" ? distance : Infinity,
              ),
            ]}
            names={["distance"]}
            inputs={[]}
          />
        </Card>
      )}
    </>
  );
}

function Incidents() {
  const show = (incident: Incident) => {
    const [whole, ...closeUps] = index.stretches;
    const near = closeUps.find(([from, to]) => from <= incident.step && incident.step <= to);
    const reach = closeUps.length && (closeUps[0][1] - closeUps[0][0]) >> 1;
    const own = [Math.max(incident.step - reach, whole[0]), incident.step + reach];
    const [from, to] = near ?? (reach && index.isServed ? own : [null, null]);
    go({
      rank: incident.rank,
      measure: groupOf(incident),
      name: nameOf(incident),
      from,
      to,
      statistic: null,
      q: null,
    });
  };
  return (
    <Card title={counted(index.incidents.length, "incident")} class="incidents">
      {index.incidents.map((incident) => (
        <Button press={() => show(incident)}>
          <span>
            <b>{incident.kind}</b> step {count(incident.step)}, rank {incident.rank}
          </span>
          <code>{incident.name}</code>
          <small>{incident.reason}</small>
        </Button>
      ))}
    </Card>
  );
}
