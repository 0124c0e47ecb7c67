import uPlot from "uplot";
import { go, useAddress } from "../address";
import { useData } from "../data";
import { bytes, counted, duration, extent } from "../format";
import { Card, Pending, Select } from "../parts/frame";
import { line, Plot } from "../parts/Plot";
import type { Profile, Rank } from "./model";

type Timeline = { us: number[] } & Record<"allocated" | "reserved", (number | null)[]>;

function peakOf({ memory }: Rank): number {
  const peak = memory?.peaks[memory.component];
  return peak?.allocated_bytes ?? peak?.reserved_bytes ?? 0;
}

export function Memory({ profile }: { profile: Profile }) {
  const address = useAddress();
  const ranks = profile.ranks.filter(
    ({ rank, memory }) => memory && profile.withMemory.includes(rank),
  );
  const own =
    ranks.find(({ rank }) => rank === address.number("rank")) ??
    ranks.toSorted((a, b) => peakOf(b) - peakOf(a))[0];
  const state = useData<{ components: Record<string, Timeline> }>(`memory/${own.rank}`);
  const components = Object.keys(state.data?.components ?? {});
  const name =
    [address.text("component"), own.memory?.component].find((each) =>
      components.includes(each ?? ""),
    ) ?? components[0];
  const timeline = state.data?.components[name];
  const make = (): [Partial<uPlot.Options>, uPlot.AlignedData] => {
    const { us, ...sizes } = timeline as Timeline;
    const known = Object.entries(sizes).filter(([, points]) =>
      points.some((size) => size !== null),
    );
    const series = known.map(([label]) => ({
      ...(label === "reserved"
        ? line(label, "reference", bytes, [5, 3])
        : line(label, "suspect", bytes)),
      points: { show: false },
      paths: uPlot.paths.stepped?.({ align: 1 }),
    }));
    const top = 1.05 * extent(known.flatMap(([, points]) => points))[1] || 1;
    const time = {
      label: "time",
      value: (_: uPlot, at: number | null) => (at === null ? "" : duration(at)),
    };
    const options = {
      series: [time, ...series],
      legend: { show: true },
      scales: { y: { range: [0, top] as [number, number] } },
    };
    return [options, [us, ...known.map(([, points]) => points)]];
  };
  const tools = (
    <>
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
        options={profile.withMemory}
        pick={(rank) => go({ rank })}
      />
    </>
  );
  const holders = own.memory?.alive_at_peak.slice(0, 5) ?? [];
  return (
    <Card title="Memory" tools={tools}>
      {timeline ? (
        <Plot
          label="Memory over time"
          height={190}
          make={make}
          inputs={[timeline]}
          x={duration}
          y={bytes}
        />
      ) : (
        <Pending state={state} />
      )}
      {holders.length > 0 && (
        <table>
          <caption>
            Alive at the peak of {bytes(peakOf(own))}
            {own.memory?.peaks[own.memory.component].is_lower_bound && " or more"}
          </caption>
          <tbody>
            {holders.map((holder) => (
              <tr>
                <td class="long">{holder.name}</td>
                <td class="number">{counted(holder.blocks, "block")}</td>
                <td class="number">{bytes(holder.bytes)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </Card>
  );
}
