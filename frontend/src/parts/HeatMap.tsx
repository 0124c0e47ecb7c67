import { useEffect, useRef, useState } from "preact/hooks";
import { pixels } from "../format";
import { colour, useIsDark } from "./theme";

// `share` maps a value to 0..1, or to -1..1 on a scale with two sides.
export interface Scale {
  share: (value: number, cell: number) => number;
  ends: [string, string];
  hasTwoSides?: boolean;
}

interface Props {
  label: string;
  values: Float32Array; // NaN: nothing there. Infinity: NaN or Inf there; -Infinity: in the reference.
  columns: number;
  scale: Scale;
  describe: (row: number, column: number) => string;
  height: number;
  names?: string[];
  tick?: (column: number) => string;
  chosen?: number;
  marks?: [row: number, text: string][];
  pick?: (row: number) => void;
}

const NAME_HEIGHT = 12;

export function HeatMap(props: Props) {
  const { values, columns, scale, names, chosen, marks, pick } = props;
  const rows = values.length / columns;
  const canvas = useRef<HTMLCanvasElement>(null);
  const [pointed, setPointed] = useState<[number, number]>();
  const isDark = useIsDark();
  useEffect(() => paint(canvas.current as HTMLCanvasElement, props), [values, scale, isDark]);

  const rowHeight = names ? Math.min(Math.max(props.height / rows, 1), 20) : props.height / rows;
  const stride = Math.ceil(NAME_HEIGHT / rowHeight) | 1; // odd, or only biases might be named
  const isNamed = (row: number) =>
    row === chosen ||
    (row % stride === 0 && (chosen === undefined || Math.abs(row - chosen) >= stride));
  const cellAt = (event: MouseEvent): [number, number] => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    const place = (share: number, of: number) =>
      Math.min(Math.max(Math.floor(share * of), 0), of - 1);
    return [
      place((event.clientY - box.top) / box.height, rows),
      place((event.clientX - box.left) / box.width, columns),
    ];
  };
  const press = (event: KeyboardEvent) => {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (move && pick) {
      event.preventDefault();
      pick(Math.min(Math.max((chosen ?? 0) + move, 0), rows - 1));
    }
  };
  return (
    <figure class={`heat ${names ? "named" : ""} ${marks?.length ? "marked" : ""}`}>
      <div class="cells" style={pixels({ height: rows * rowHeight })}>
        {names?.map(
          (name, row) =>
            isNamed(row) && (
              <button
                type="button"
                tabIndex={-1} // the keyboard chooses rows on the canvas
                class={row === chosen ? "bare name chosen" : "bare name"}
                style={pixels({ top: (row + 0.5) * rowHeight })}
                onClick={() => {
                  canvas.current?.focus({ preventScroll: true });
                  pick?.(row);
                }}
              >
                <bdi>{name}</bdi>
              </button>
            ),
        )}
        <canvas
          ref={canvas}
          aria-label={props.label}
          tabIndex={pick ? 0 : undefined}
          onMouseMove={(event) => setPointed(cellAt(event))}
          onMouseLeave={() => setPointed(undefined)}
          onClick={(event) => pick?.(cellAt(event)[0])}
          onKeyDown={press}
        />
        {chosen !== undefined && (
          <i class="row" style={pixels({ top: chosen * rowHeight, height: rowHeight })} />
        )}
        {marks?.map(([row, text]) => (
          <span class="mark" style={pixels({ top: (row + 0.5) * rowHeight })}>
            ◂ {text}
          </span>
        ))}
      </div>
      {props.tick && (
        <div class="columns">
          {[...new Set([0, 1, 2, 3, 4].map((part) => Math.round((part * (columns - 1)) / 4)))].map(
            (column) => {
              const share = (100 * (column + 0.5)) / columns;
              return (
                <span style={{ left: `${share}%`, translate: `-${columns > 20 ? share : 50}%` }}>
                  {props.tick?.(column)}
                </span>
              );
            },
          )}
        </div>
      )}
      <figcaption>
        <span>
          {scale.ends[0]} <i class={scale.hasTwoSides ? "ramp both" : "ramp"} /> {scale.ends[1]}
        </span>
        {values.includes(Infinity) && (
          <span>
            <i class="swatch broken" /> NaN or Inf
          </span>
        )}
        {values.includes(-Infinity) && (
          <span>
            <i class="swatch broken-reference" /> NaN or Inf in the reference
          </span>
        )}
      </figcaption>
      <output class="pointed">
        {pointed && pointed[0] < rows && pointed[1] < columns && props.describe(...pointed)}
      </output>
    </figure>
  );
}

function paint(canvas: HTMLCanvasElement, { values, columns, scale }: Props) {
  Object.assign(canvas, { width: columns, height: values.length / columns });
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  const channels = (name: string) => {
    context.fillStyle = colour(name); // which spells it as #rrggbb
    return [1, 3, 5].map((at) => Number.parseInt(String(context.fillStyle).slice(at, at + 2), 16));
  };
  const [cold, calm, warm, hot] = ["cold", "calm", "warm", "hot"].map(channels);
  const [ours, theirs] = ["broken", "broken-reference"].map(channels);
  const image = context.createImageData(canvas.width, canvas.height);
  values.forEach((value, cell) => {
    if (Number.isNaN(value)) return;
    const share = Math.min(Math.max(scale.share(value, cell) || 0, -1), 1);
    const broken = value > 0 ? ours : theirs;
    const [from, to, part] = !Number.isFinite(value)
      ? [broken, broken, 0]
      : share < 0
        ? [calm, cold, -share]
        : share < 0.5
          ? [calm, warm, 2 * share]
          : [warm, hot, 2 * share - 1];
    for (let at = 0; at < 3; at++)
      image.data[4 * cell + at] = from[at] + part * (to[at] - from[at]);
    image.data[4 * cell + 3] = 255;
  });
  context.putImageData(image, 0, 0);
}
