// What saved tensors add: a histogram, and where in the tensor the error lies.
import { useMemo } from "preact/hooks";
import { floatsOf, load } from "../data";
import { count, extent, figure } from "../format";
import { Key, Pending } from "../parts/frame";
import { HeatMap } from "../parts/HeatMap";
import { useHeld } from "../parts/steady";

interface Picture {
  name: string;
  lines: string[];
  low: number;
  high: number;
  counts: number[][];
  size: [number, number];
  cells: [number, number];
  heat: string;
}

export function Pictures({ path }: { path: string }) {
  const state = useHeld(path, () => load<{ pictures: Picture[] }>(`pictures/${path}`));
  if (!state.data) return <Pending state={state} />;
  return (
    <div aria-busy={state.isStale}>
      {state.data.pictures.map((picture) => (
        <div class="picture">
          <h3>Values of {picture.name}</h3>
          <Histogram {...picture} />
          <Heat {...picture} />
          {picture.lines.map((line) => (
            <p class="quiet">{line}</p>
          ))}
        </div>
      ))}
    </div>
  );
}

function Histogram({ counts, low, high }: Picture) {
  if (!counts.flat().some(Boolean)) return <p class="quiet">All are NaN, Inf or a mask's fill.</p>;
  const tallest = Math.max(...counts.flat(), 1);
  // A bin that is not empty stays visible beside one of millions.
  const top = (found: number) => 99 - (found && Math.max((97 * found) / tallest, 2));
  const outline = (own: number[]) =>
    `M0 99${own.map((found, at) => `V${top(found)}H${at + 1}`).join("")}V99`;
  return (
    <figure>
      <svg
        class="histogram"
        viewBox={`0 0 ${counts[0].length} 100`}
        preserveAspectRatio="none"
        role="img"
        aria-label="Histogram"
      >
        {counts.map((own, side) => (
          <path class={side ? "reference" : "suspect"} d={outline(own)} />
        ))}
      </svg>
      <div class="ticks">
        <span>{figure(low)}</span>
        {counts.length > 1 && (
          <span class="controls">
            <Key colour="reference">reference</Key>
            <Key colour="suspect">suspect</Key>
          </span>
        )}
        <span>{figure(high)}</span>
      </div>
    </figure>
  );
}

function Heat({ counts, heat, size, cells }: Picture) {
  const values = useMemo(() => floatsOf(heat), [heat]);
  const scale = useMemo(() => {
    const largest = Math.max(extent(values)[1], 0);
    return {
      share: (value: number) => value / largest,
      ends: ["0", figure(largest, 3)] as [string, string],
    };
  }, [values]);
  const title = counts.length > 1 ? "Absolute error" : "Magnitude";
  const span = (axis: number, cell: number) => {
    const [first, after] = [cell, cell + 1].map((at) => Math.ceil((at * size[axis]) / cells[axis]));
    return after - first > 1 ? `${first}:${after}` : first;
  };
  return (
    <>
      <h3>
        {title} <small>as {size.map(count).join(" × ")}</small>
      </h3>
      <HeatMap
        label={title}
        values={values}
        columns={cells[1]}
        scale={scale}
        height={Math.min(cells[0] * 20, 128)}
        describe={(row, column) =>
          `[${span(0, row)}, ${span(1, column)}] ${figure(values[row * cells[1] + column], 3)}`
        }
      />
    </>
  );
}
