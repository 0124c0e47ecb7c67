import { useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { bytes, count, extent, figure, pixels, toldApart, type Writer } from "../format";
import { colour, useIsDark } from "./theme";

interface Props {
  label: string;
  height: number;
  make: () => [Partial<uPlot.Options>, uPlot.AlignedData];
  inputs: unknown[];
  x?: Writer;
  y?: Writer;
  describe?: (point: number) => string; // for the point under the mouse
  zoom?: (first: number, last: number) => void;
}

export function Plot(props: Props) {
  const { label, height, make, inputs, x = count, y = figure, describe, zoom } = props;
  const [pointed, setPointed] = useState<number | null>(null);
  const box = useRef<HTMLDivElement>(null);
  const isDark = useIsDark();
  useLayoutEffect(() => {
    const element = box.current as HTMLElement;
    const [options, data] = make();
    const isLog = options.scales?.y?.distr === 3;
    const setSelect = ({ select, posToVal }: uPlot) => {
      const [first, last] = [select.left, select.left + select.width].map((at) =>
        posToVal(at, "x"),
      );
      if (select.width) zoom?.(Math.floor(first), Math.ceil(last));
    };
    const setCursor = ({ cursor }: uPlot) => describe && setPointed(cursor.idx ?? null);
    setPointed(null);
    const plot = new uPlot(
      {
        width: element.clientWidth,
        height,
        series: [],
        legend: { show: false },
        padding: [10, 30, 0, 0],
        cursor: { y: false, drag: { setScale: !zoom, dist: 6 } },
        axes: [
          { ...axis(x), size: 26, space: 80, grid: { show: false }, ...(x === count && WHOLE) },
          {
            ...axis(y),
            size: widthOfLabels,
            space: 22,
            ...(isLog && DECADES),
            ...(y === bytes && BINARY),
          },
        ],
        ...options,
        scales: { ...options.scales, x: { time: false, ...options.scales?.x } },
        hooks: {
          ...options.hooks,
          setSelect: [setSelect],
          setCursor: [...(options.hooks?.setCursor ?? []), setCursor],
        },
      },
      data,
      element,
    );
    const observer = new ResizeObserver(() => {
      if (plot.width !== element.clientWidth) plot.setSize({ width: element.clientWidth, height });
    });
    observer.observe(element);
    return () => {
      observer.disconnect();
      plot.destroy();
    };
  }, [isDark, ...inputs]);
  return (
    <>
      <div
        class="plot"
        role="img"
        aria-label={label}
        ref={box}
        style={pixels({ minHeight: height })}
      />
      {describe && <output class="pointed">{pointed !== null && describe(pointed)}</output>}
    </>
  );
}

const FONT = "11px system-ui, sans-serif";

// Most fit in one width, so that charts line up.
function widthOfLabels(_: uPlot, labels: string[] | null): number {
  const context = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
  context.font = FONT;
  const widths = (labels ?? []).map((label) => context.measureText(label).width);
  return Math.ceil(Math.max(66, ...widths.map((width) => width + 10)));
}

function axis(text: Writer): uPlot.Axis {
  return {
    stroke: colour("quiet"),
    font: FONT,
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
    values: (_, splits) => {
      const texts = toldApart(
        splits.filter((value) => value !== null),
        text,
      );
      return splits.map((value) => (value === null ? "" : (texts.shift() as string)));
    },
  };
}

const WHOLE: uPlot.Axis = {
  incrs: Array.from({ length: 30 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3)),
};

const BINARY: uPlot.Axis = { incrs: Array.from({ length: 60 }, (_, power) => 2 ** power) };

const DECADES: uPlot.Axis = {
  // uPlot draws no axis unless one of these fits, and its own end near 1e32.
  incrs: (_plot, _axis, _low, high) => [Math.max(high, 10)],
  filter: (_, splits) => splits,
  splits: (plot, _, low, high) => {
    const [first, last] = [low, high].map((end) => Math.round(Math.log10(end)));
    const stride = Math.ceil((last - first) / Math.max(Math.floor(plot.height / 26), 1));
    // Both ends are named, since zeros stand on the floor and NaN at the ceiling.
    const length = Math.max(Math.round((last - first) / stride), 1);
    const powers = [...Array.from({ length }, (_, at) => last - at * stride), first];
    return powers.map((power) => Number(`1e${power}`)).reverse();
  },
};

// Whole decades. Beyond `most` of them, the smallest values would flatten the rest.
export function logScale(
  values: (number | null)[],
  most = 30,
): uPlot.Scale & { range: [number, number] } {
  const [low, high] = extent(values.filter((value) => value !== null && value > 0));
  const top = low > high ? 0 : Math.min(Math.ceil(Math.log10(high)), 300);
  const lowest = low > high ? -8 : Math.floor(Math.log10(low));
  const bottom = Math.min(Math.max(lowest, top - most), top - 1);
  return { distr: 3, range: [Number(`1e${bottom}`), Number(`1e${top}`)] };
}

export function line(
  label: string,
  name: string,
  text: (value: number) => string,
  dash?: number[],
) {
  const value = (_: uPlot, number: number | null) => (number === null ? "" : text(number));
  return { label, stroke: colour(name), width: 1.5, dash, value } satisfies uPlot.Series;
}
