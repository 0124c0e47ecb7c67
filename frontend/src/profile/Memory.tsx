import uPlot from "uplot";
import { go, useAddress } from "../address";
import { load } from "../data";
import { bytes, counted, extent, figure, memorySize } from "../format";
import { Card, Pending, Select } from "../parts/frame";
import { line, Plot } from "../parts/Plot";
import { Action, useHeld } from "../parts/steady";
import type { Holder, Profile, Rank } from "./model";
import { Name } from "./Name";

type Timeline = { us: number[] } & Record<"allocated" | "reserved", (number | null)[]>;

const milliseconds = (us: number, digits?: number) => `${figure(us / 1000, digits)} ms`;

function peakOf({ memory }: Rank): number {
  const peak = memory?.peaks[memory.component];
  return peak?.allocated_bytes ?? peak?.reserved_bytes ?? 0;
}

export function Memory({ profile }: { profile: Profile }) {
  const address = useAddress();
  const ranks = profile.ranks.filter(({ memory }) => memory);
  const own =
    ranks.find(({ rank }) => rank === address.number("rank")) ??
    ranks.toSorted((a, b) => peakOf(b) - peakOf(a))[0];
  const hasTimeline = profile.withMemory.includes(own.rank);
  const state = useHeld(`memory/${own.rank}`, async () =>
    hasTimeline
      ? load<{ components: Record<string, Timeline> }>(`memory/${own.rank}`)
      : { components: {} as Record<string, Timeline> },
  );
  const components = Object.keys(state.data?.components ?? {});
  const name =
    [address.text("component"), own.memory?.component].find((each) =>
      components.includes(each ?? ""),
    ) ?? components[0];
  const timeline = state.data?.components[name];
  const [from, to] = [address.number("from"), address.number("to")];
  const zoom =
    from !== undefined && to !== undefined && from < to
      ? ([from, to] as [number, number])
      : undefined;
  const make = (): [Partial<uPlot.Options>, uPlot.AlignedData] => {
    const { us, ...sizes } = timeline as Timeline;
    const known = Object.entries(sizes).filter(([, points]) =>
      points.some((size) => size !== null),
    );
    const series = known.map(([label]) => ({
      ...(label === "reserved"
        ? line(label, "reference", memorySize, [5, 3])
        : line(label, "suspect", memorySize)),
      points: { show: false },
      paths: uPlot.paths.stepped?.({ align: 1 }),
    }));
    const top = 1.05 * extent(known.flatMap(([, points]) => points))[1] || 1;
    const time = {
      label: "time",
      value: (_: uPlot, at: number | null) => (at === null ? "" : milliseconds(at, 7)),
    };
    const options = {
      series: [time, ...series],
      legend: { show: true },
      scales: { x: zoom ? { range: zoom } : {}, y: { range: [0, top] as [number, number] } },
    };
    return [options, [us, ...known.map(([, points]) => points)]];
  };
  const tools = (
    <>
      {timeline && <small>Drag to zoom</small>}
      {timeline && (
        <Action isOff={!zoom} press={() => go({ from: null, to: null })}>
          Zoom out
        </Action>
      )}
      {name && (
        <Select
          label="Of"
          value={name}
          options={components}
          pick={(component) => go({ component })}
        />
      )}
      <Select
        label="Rank"
        value={own.rank}
        options={ranks.map(({ rank }) => rank)}
        pick={(rank) => go({ rank })}
      />
    </>
  );
  const { alive_at_peak = [], by_module = [], earlier_bytes = 0 } = own.memory ?? {};
  const listed = alive_at_peak.reduce((sum, holder) => sum + holder.bytes, 0);
  const peak = `${memorySize(peakOf(own))}${own.memory?.peaks[own.memory.component].is_lower_bound ? " or more" : ""}`;
  return (
    <Card title="Memory" tools={tools} class="wide">
      {timeline ? (
        <div aria-busy={state.isStale}>
          <Plot
            label="Memory over time"
            height={190}
            make={make}
            inputs={[timeline, from, to]}
            x={milliseconds}
            y={bytes}
            zoom={(first, last) => go({ from: Math.max(first, 0), to: last })}
          />
        </div>
      ) : (
        hasTimeline && <Pending state={state} />
      )}
      <div class="holders">
        <Holders title={`Alive at the peak of ${peak}`} holders={alive_at_peak} />
        <Holders title="Alive at the peak, by module" holders={by_module} isPath />
      </div>
      <p class="quiet">
        {listed > 0 &&
          listed < 0.95 * peakOf(own) &&
          `These blocks are ${memorySize(listed)} of the peak. `}
        {earlier_bytes > 0 &&
          `${memorySize(earlier_bytes)} of the peak is from before the capture.`}
      </p>
    </Card>
  );
}

function Holders(props: { title: string; holders: Holder[]; isPath?: boolean }) {
  const largest = extent(props.holders.map((holder) => holder.bytes))[1];
  if (!props.holders.length) return null;
  return (
    <table>
      <caption>{props.title}</caption>
      <tbody>
        {props.holders.map((holder) => (
          <tr>
            <Name text={holder.name} isPath={props.isPath || holder.name.includes("/")} />
            <td class="number">{counted(holder.blocks, "block")}</td>
            <td class="number">{memorySize(holder.bytes)}</td>
            <td class="share">
              <i style={{ width: `${(100 * holder.bytes) / largest}%` }} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
