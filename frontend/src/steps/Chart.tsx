// Each call's error, or in one run its largest value, in the order of execution.
import { useMemo, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { go, useAddress } from "../address";
import { figure, scientific } from "../format";
import { Card, Key } from "../parts/frame";
import { logScale, Plot } from "../parts/Plot";
import { Action } from "../parts/steady";
import { colour } from "../parts/theme";
import { type Group, index, isComparison, NONE, type Side, type Step, suspectsCall } from "./model";
import { GROUPS, SHAPES, Sign, WORDS } from "./Sign";
import { isInMicro, type Selection, selectCall } from "./selection";

const COLUMNS = 400;
const TITLE = isComparison ? "Relative error by call" : "Largest magnitude by call";

export function Chart(props: { step: Step; selection: Selection }) {
  const [{ calls, countsOf }] = props.step.sides;
  const { cause, victim } = countsOf(NONE);
  const hasLevels = useMemo(() => calls.level.some((level) => level !== null), [calls]);
  return hasLevels || cause + victim ? <Levels {...props} /> : null;
}

function Levels({ step, selection }: { step: Step; selection: Selection }) {
  const [side] = step.sides;
  const address = useAddress();
  const end = side.calls.module.length - 1;
  // A zoom outlasts a change of step, unless this one ends before it begins.
  const from = address.number("from") ?? 0;
  const last = from < end ? Math.min(address.number("to") ?? end, end) : end;
  const first = from < end ? Math.max(Math.min(from, last - 1), 0) : 0;
  const thin = useMemo(
    () => thinned(side, first, last, selection.micro),
    [side, first, last, selection.micro],
  );
  const chosen = suspectsCall(step, selection);
  const [pointed, setPointed] = useState(NONE);
  const latest = useRef(NONE);
  const labels = useRef<(value: number) => string>(String);

  const make = (): [Partial<uPlot.Options>, uPlot.AlignedData] => {
    // A few tiny errors must not flatten the jump, so they share the floor with the zeros.
    const levels = thin.calls.flatMap((call) => side.calls.level[call] || []).sort((a, b) => a - b);
    const y = logScale([...levels.slice(Math.floor(levels.length / 30)), ...thin.band], 14);
    y.range[0] /= 10;
    const isBroken = (call: number) => index.nonfiniteStates.includes(side.calls.state[call]);
    const hasBroken = thin.calls.some(isBroken);
    if (hasBroken) y.range[1] *= 10;
    labels.current = (value) => {
      if (hasBroken && value > y.range[1] / 2) return "NaN, Inf";
      return `${value < 2 * y.range[0] ? "≤" : ""}${value.toExponential(0)}`;
    };
    const [floor, ceiling] = y.range;
    const height = (call: number) =>
      isBroken(call) ? ceiling : Math.min(Math.max(side.calls.level[call] ?? 0, floor), ceiling);
    // A cause without a level, such as other code, stands above the scale.
    const position = (plot: uPlot, call: number, inCanvas: boolean) => {
      const isOff =
        side.group(call) === "cause" && side.calls.level[call] === null && !isBroken(call);
      const down = isOff
        ? plot.valToPos(ceiling, "y", inCanvas) - 8 * (inCanvas ? devicePixelRatio : 1)
        : plot.valToPos(height(call), "y", inCanvas);
      return [plot.valToPos(call, "x", inCanvas), down] as const;
    };
    const point = (plot: uPlot) => {
      const { left = -1, top = -1 } = plot.cursor;
      const distance = (call: number) => {
        const [across, down] = position(plot, call, false);
        return Math.hypot(across - left, down - top) - (side.group(call) === "cause" ? 6 : 0);
      };
      const near = thin.calls.filter((call) => left >= 0 && distance(call) < 24);
      latest.current = near.sort((a, b) => distance(a) - distance(b))[0] ?? NONE;
      setPointed(latest.current);
    };
    const listen = (plot: uPlot) =>
      plot.over.addEventListener(
        "click",
        () => latest.current !== NONE && selectCall(0, latest.current),
      );
    const draw = (plot: uPlot) => {
      drawPhases(plot, thin.phases);
      drawSigns(plot, side, thin.calls, (call) => position(plot, call, true));
      if (chosen >= first && chosen <= last) drawRing(plot, ...position(plot, chosen, true));
    };
    const band: uPlot.Series = {
      fill: colour("band"),
      fillTo: floor,
      width: 0,
      spanGaps: true,
      points: { show: false },
      paths: uPlot.paths.stepped?.({ align: 1 }),
    };
    const options = {
      series: [{}, band],
      scales: { y, x: { range: [first - 0.5, last + 0.5] as [number, number] } },
      padding: [20, 12, 0, 0] as uPlot.Padding,
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 } },
      hooks: { draw: [draw], setCursor: [point], ready: [listen] },
    };
    return [options, [thin.starts, thin.band.map((bound) => bound && Math.max(bound, floor))]];
  };
  const [culprit] = side.countsOf(NONE).cause ? [] : index.culprits;
  const rank = index.ranks.length > 1 ? `, rank ${culprit?.rank}` : "";
  const cause = culprit ? `cause: see step ${culprit.step}${rank}` : WORDS.cause;
  const tools = (
    <>
      {GROUPS.map((group) => (
        <span class="key">
          <Sign group={group} /> {group === "cause" ? cause : WORDS[group]}
        </span>
      ))}
      {isComparison && <Key colour="band">rounding</Key>}
    </>
  );
  return (
    <Card title={TITLE} tools={tools} class="chart">
      {/* biome-ignore lint/a11y/noStaticElementInteractions: it only leaves the focus alone */}
      <div onMouseDown={keepFocus}>
        <Plot
          label={TITLE}
          height={128}
          make={make}
          inputs={[thin, chosen]}
          y={(value) => labels.current(value)}
          zoom={(from, to) => go({ from: Math.max(from, 0), to })}
        />
      </div>
      <Action isOff={last - first === end} press={() => go({ from: null, to: null })}>
        Zoom out
      </Action>
      <output>{pointed > NONE && pointed <= end && describe(side, pointed)}</output>
    </Card>
  );
}

// A drag would take it from the list that has it. A field must lose it, or it would get the keys.
function keepFocus(event: MouseEvent) {
  if (!document.activeElement?.matches("input")) event.preventDefault();
}

function describe(side: Side, call: number): string {
  const level = side.calls.level[call];
  const size = level === null ? "" : isComparison ? scientific(level) : figure(level);
  return [side.path(side.calls.module[call]), side.name(call), side.location(call), size].join(
    "   ",
  );
}

// In each column, the largest of each group. So no jump is lost, however many calls there are.
function thinned(side: Side, first: number, last: number, micro: number) {
  const { level, bound } = side.calls;
  const stride = Math.ceil((last - first + 1) / COLUMNS);
  const [calls, starts, band]: [number[], number[], (number | null)[]] = [[], [], []];
  const phases: [number, string][] = [];
  for (let start = first; start <= last; start += stride) {
    const largest = new Map<Group, number>();
    let widest = 0;
    for (let call = start; call < start + stride && call <= last; call++) {
      const group = side.group(call);
      if (side.phase(call) !== phases.at(-1)?.[1]) phases.push([call, side.phase(call)]);
      if (group === "hidden" || !isInMicro(side.calls.micro[call], micro)) continue;
      if (level[call] === null && (group === "unchecked" || group === "plain")) continue;
      const known = largest.get(group);
      if (known === undefined || (level[call] ?? 0) > (level[known] ?? 0)) largest.set(group, call);
      widest = Math.max(widest, Math.min(bound[call] ?? 0, 1));
    }
    calls.push(...largest.values());
    starts.push(start - 0.5);
    band.push(widest || null);
  }
  return { calls, starts: [...starts, last + 0.5], band: [...band, band.at(-1) ?? null], phases };
}

function drawSigns(
  plot: uPlot,
  side: Side,
  calls: number[],
  at: (call: number) => readonly [number, number],
) {
  for (const group of [...GROUPS].reverse()) {
    const [shape, all] = [new Path2D(SHAPES[group]), new Path2D()];
    const size = devicePixelRatio * (group === "cause" ? 1.1 : calls.length > 150 ? 0.5 : 0.8);
    for (const call of calls.filter((each) => side.group(each) === group)) {
      const [e, f] = at(call);
      all.addPath(shape, { a: size, d: size, e, f });
    }
    plot.ctx.fillStyle = colour(group);
    plot.ctx.fill(all);
  }
}

function drawRing({ ctx }: uPlot, x: number, y: number) {
  Object.assign(ctx, { strokeStyle: colour("text"), lineWidth: 1.2 * devicePixelRatio });
  ctx.beginPath();
  ctx.arc(x, y, 11 * devicePixelRatio, 0, 2 * Math.PI);
  ctx.stroke();
}

function drawPhases(plot: uPlot, phases: [number, string][]) {
  const { ctx, bbox } = plot;
  const edges = [
    ...phases.map(([call]) => plot.valToPos(call - 0.5, "x", true)),
    bbox.left + bbox.width,
  ];
  const font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  ctx.save();
  Object.assign(ctx, { font, textAlign: "left", textBaseline: "top" });
  phases.forEach(([, name], at) => {
    if (edges[at + 1] - edges[at] < 60 * devicePixelRatio) return;
    ctx.fillStyle = colour("line");
    ctx.fillRect(edges[at], 0, devicePixelRatio, bbox.top + bbox.height);
    ctx.fillStyle = colour("quiet");
    ctx.fillText(name, edges[at] + 6 * devicePixelRatio, devicePixelRatio);
  });
  ctx.restore();
}
