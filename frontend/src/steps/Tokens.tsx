// The error of each token at each layer. Tokens without a counterpart stand beside the others.
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { go, useAddress } from "../address";
import { floatsOf, load } from "../data";
import { extent, pixels, scientific } from "../format";
import { Card, Empty, Key, Pending, Tabs } from "../parts/frame";
import { useHeld } from "../parts/steady";
import { colour, useIsDark } from "../parts/theme";
import { type Group, NONE, noCounts, type Side, type Step, summedUp, suspectsCall } from "./model";
import { Sign } from "./Sign";
import { type Selection, selectCall } from "./selection";
import { cellText, stretchesOf, type TokenMap, unpairedText } from "./tokenMap";
import "./tokens.css";

type Cell = [row: number, column: number];

interface Row {
  name: string;
  group: Group;
  calls: number[];
  errors: Float32Array;
}

const DEPTHS = ["layers", "all modules"];
const MOVES: Record<string, Cell> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

export function Tokens({ step, selection }: { step: Step; selection: Selection }) {
  // A map's numbers of modules and calls are those of its own step.
  const state = useHeld(step.key, async () => ({
    map: await load<TokenMap>(`tokens/${step.key}`),
    side: step.sides[0],
  }));
  const shown = state.data;
  const depth = useAddress().text("depth") === "all" ? DEPTHS[1] : DEPTHS[0];
  const tools = (
    <Tabs
      names={DEPTHS}
      chosen={depth}
      pick={(name) => go({ depth: name === DEPTHS[0] ? null : "all" })}
    />
  );
  const against = shown ? `: ${shown.map.sides[1]} against ${shown.map.sides[0]}` : "";
  return (
    <Card
      title={`Relative error by ${shown?.map.noun ?? "token"}${against}`}
      tools={tools}
      class="tokens"
    >
      {shown ? (
        <Drawing
          {...shown}
          showsAll={depth === DEPTHS[1]}
          call={suspectsCall(step, selection)}
          isStale={state.isStale}
        />
      ) : (
        <Pending state={state} />
      )}
    </Card>
  );
}

function rowsOf(map: TokenMap, side: Side, showsAll: boolean): Row[] {
  const [errors, width] = [floatsOf(map.errors), map.columns.length];
  const causesIn = (module: number) => side.countsOf(module).cause;
  return map.rows.flatMap(({ module, edge, isLayer, calls }, at) => {
    const counts = noCounts();
    for (const call of calls) if (call !== NONE) counts[side.group(call)]++;
    // A cause in a module's own code shows at its output.
    const deeper = side.childrenOf(module).reduce((sum, child) => sum + causesIn(child), 0);
    if (edge.startsWith("output")) counts.cause += causesIn(module) - deeper;
    const name = edge === "output" ? side.path(module) : `${side.path(module)}, ${edge}`;
    const own = errors.subarray(at * width, (at + 1) * width);
    return showsAll || isLayer || counts.cause
      ? { name, group: summedUp(counts), calls, errors: own }
      : [];
  });
}

function Drawing(props: {
  map: TokenMap;
  side: Side;
  showsAll: boolean;
  call: number;
  isStale: boolean;
}) {
  const { map, side, showsAll, call } = props;
  const rows = useMemo(() => rowsOf(map, side, showsAll), [map, side, showsAll]);
  const canvas = useRef<HTMLCanvasElement>(null);
  const isDark = useIsDark();
  useEffect(() => {
    if (canvas.current) paint(canvas.current, rows, map.floor);
  }, [rows, isDark]);
  const [pointed, setPointed] = useState("");
  const [picked, setPicked] = useState<Cell>([NONE, NONE]);
  const named = call !== NONE && side.group(call) === "cause" ? map.worst : null;
  const chosen = call === NONE ? undefined : cellOf(rows, call, picked, named);
  const inSight = chosen?.[0] ?? rows.findIndex(({ group }) => group === "cause");
  const box = useRef<HTMLDivElement>(null);
  const height = rows.length > 14 ? 14 : 22;
  useLayoutEffect(() => {
    const element = box.current;
    const offset = inSight * height - (element?.scrollTop ?? 0);
    if (element && inSight !== NONE && (offset < 0 || offset + 3 * height > element.clientHeight)) {
      element.scrollTop = inSight * height - element.clientHeight / 2;
    }
  }, [rows[inSight]?.name, showsAll]);

  const width = map.columns.length;
  const describe = ([row, column]: Cell) =>
    `${rows[row].name}, ${cellText(map, map.columns[column], rows[row].errors[column])}`;
  const within = (place: number, of: number) => Math.min(Math.max(Math.floor(place), 0), of - 1);
  const cellAt = ({ clientX, clientY }: MouseEvent): Cell => {
    const area = (canvas.current as HTMLElement).getBoundingClientRect();
    const across = ((clientX - area.left) * width) / area.width;
    return [within((clientY - area.top) / height, rows.length), within(across, width)];
  };
  const pick = (cell: Cell, isPassing: boolean) => {
    const found = rows[cell[0]].calls[cell[1]];
    if (props.isStale || found === NONE) return;
    setPicked(cell);
    selectCall(0, found, isPassing);
  };
  const press = (event: KeyboardEvent) => {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    // On to the next cell that was measured.
    let [row, column] = chosen ?? [Math.max(inSight, 0) - move[0], -move[1]];
    do [row, column] = [row + move[0], column + move[1]];
    while (rows[row]?.calls[column] === NONE);
    if (rows[row]?.calls[column] !== undefined) pick([row, column], true);
  };
  const pooled = extent(map.columns.map(({ tokens }) => tokens))[1];
  const has = (test: (error: number) => boolean) => rows.some(({ errors }) => errors.some(test));
  return (
    <>
      {rows.length ? (
        <div class="map" ref={box} aria-busy={props.isStale}>
          <small class="corner">{map.noun === "sample" ? "sample" : "sequence"}</small>
          <div class="titles">
            {stretchesOf(map).map(([title, columns]) => (
              <span style={{ width: `${(100 * columns) / width}%` }} title={title}>
                {title}
              </span>
            ))}
          </div>
          <ol aria-label="Layers" style={pixels({ lineHeight: height })}>
            {rows.map(({ name, group }, row) => (
              <li title={name} aria-current={row === chosen?.[0]}>
                <span class="name path">
                  <bdi>{name}</bdi>
                </span>
                <Sign group={group} />
              </li>
            ))}
          </ol>
          <div class="cells" style={pixels({ height: rows.length * height })}>
            <canvas
              ref={canvas}
              aria-label="Map of errors"
              tabIndex={0}
              onMouseMove={(event) => setPointed(describe(cellAt(event)))}
              onMouseLeave={() => setPointed("")}
              onClick={(event) => pick(cellAt(event), false)}
              onKeyDown={press}
            />
            {chosen && (
              <i
                style={{
                  ...pixels({ top: chosen[0] * height, height }),
                  left: `${(100 * chosen[1]) / width}%`,
                  width: `${100 / width}%`,
                }}
              />
            )}
          </div>
          <div class="beside">
            {map.unpaired.map((each) => (
              <i
                class={each.kind}
                role="img"
                aria-label={unpairedText(map, each)}
                onMouseLeave={() => setPointed("")}
                onMouseEnter={() => {
                  const [number, row, column] = each.first;
                  const first = `model call ${number}, row ${row}, column ${column}`;
                  setPointed(`${unpairedText(map, each)}, not compared. The first is in ${first}`);
                }}
              />
            ))}
          </div>
        </div>
      ) : (
        <Empty>No {map.noun} has rows in both, so none was compared.</Empty>
      )}
      <output>{pointed || (chosen ? describe(chosen) : "Choose a cell to see its call.")}</output>
      <p class="controls">
        <span class="key">
          ≤{scientific(map.floor)} <i class="ramp" /> 1
        </span>
        {pooled > 1 && (
          <span class="key">
            up to {pooled} {map.noun}s in a cell, by their largest measured error
          </span>
        )}
        {has((error) => error === Infinity) && <Key colour="broken">NaN or Inf</Key>}
        {has(Number.isNaN) && <Key colour="unmeasured">not measured</Key>}
        {map.unpaired.map((each) => (
          <Key colour={each.kind}>{unpairedText(map, each)}</Key>
        ))}
      </p>
    </>
  );
}

// The cell that was picked for this call, the one that the verdict names, or the call's worst.
function cellOf(rows: Row[], call: number, picked: Cell, named: number | null): Cell | undefined {
  if (rows[picked[0]]?.calls[picked[1]] === call) return picked;
  const row = rows.findIndex(({ calls }) => calls.includes(call));
  if (row === NONE) return undefined;
  if (named !== null && rows[row].calls[named] === call) return [row, named];
  const own = rows[row].errors.map((error, at) => (rows[row].calls[at] === call ? error : -1));
  return [row, own.indexOf(Math.max(...own))];
}

// A pixel for each cell, on a logarithmic scale from `floor` to 1. What was not measured stays clear.
function paint(canvas: HTMLCanvasElement, rows: Row[], floor: number) {
  Object.assign(canvas, { width: rows[0].errors.length, height: rows.length });
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  const shareOf = (error: number) => 1 - Math.log(error) / Math.log(floor);
  const coats: [string, (error: number) => number][] = [
    ["band", (error) => error + 1],
    ["warm", (error) => 2 * shareOf(error)],
    ["hot", (error) => 2 * shareOf(error) - 1],
    ["broken", (error) => Number(error === Infinity)],
  ];
  for (const [name, opacityOf] of coats) {
    context.fillStyle = colour(name);
    rows.forEach(({ errors }, row) => {
      errors.forEach((error, column) => {
        const opacity = opacityOf(error);
        if (!(opacity > 0)) return;
        context.globalAlpha = Math.min(opacity, 1);
        context.fillRect(column, row, 1, 1);
      });
    });
  }
}
