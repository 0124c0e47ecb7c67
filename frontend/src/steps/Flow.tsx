// The dataflow of the opened module, in both runs.
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { go, useAddress } from "../address";
import { count, pixels, scientific } from "../format";
import { Button, Empty, Tabs } from "../parts/frame";
import { HEIGHT, WIDTH } from "./layout";
import { isComparison, NONE, PHASES, SIDES, type Side, type Step } from "./model";
import { laidOut, microFor, nodesIn, type Placed, resultOf } from "./nodes";
import { Sign } from "./Sign";
import { openModule, type Selection, selectCall } from "./selection";

const WINDOW = 30; // nodes at a time: more are slow to lay out, and no easier to read
const LEAST_ZOOM = 0.8;
const AFFIXES = /^(aten|Tensor|Torch|Functional|Mint|Distributed)\.|\.(forward|backward)$/g;
const EDGES: Record<string, string> = {
  enter: "input",
  exit: "output",
  boundary_gradient: "gradient",
};

export function Flow({ step, selection }: { step: Step; selection: Selection }) {
  const side = step.sides[selection.side];
  const micro = microFor(side, selection.module, selection.phase, selection.call, selection.micro);
  const open = (module: number, phase = selection.phase) =>
    openModule(step, selection.side, module, phase);
  return (
    <section class="card flow" aria-label="Dataflow">
      <div class="head">
        <nav aria-label="Opened module">
          {side.lineage(selection.module).map((module) => (
            <Button class="bare" press={() => open(module)}>
              {side.shortName(module)}
            </Button>
          ))}
        </nav>
        <Tabs
          names={PHASES}
          chosen={selection.phase}
          pick={(phase) => open(selection.module, phase)}
        />
      </div>
      <div class="sides">
        {[...step.sides.keys()].reverse().map((number) => (
          <Graph key={number} step={step} number={number} selection={selection} micro={micro} />
        ))}
      </div>
    </section>
  );
}

function Graph(props: { step: Step; number: number; selection: Selection; micro: number }) {
  const { step, number, selection } = props;
  const [side, selected] = [step.sides[number], step.sides[selection.side]];
  const isOwn = number === selection.side;
  const module = isOwn ? selection.module : selected.counterpart.get(selection.module);
  const call = isOwn ? selection.call : (selected.calls.partner[selection.call] ?? NONE);
  // Where the batches differ, so do their numbers.
  const wanted = isOwn || !step.isRebatched ? props.micro : NONE;
  const micro = microFor(side, module ?? NONE, selection.phase, call, wanted);
  const view = call !== NONE && side.group(call) === "hidden" ? call : NONE;
  const nodes = useMemo(
    () => (module === undefined ? [] : nodesIn(side, module, selection.phase, micro, view)),
    [side, module, selection.phase, micro, view],
  );
  const hasMicro =
    side.microBatches.length > 1 && micro !== NONE && selection.phase !== "optimizer";
  const focus = useMemo(() => {
    const holding = (test: (each: number) => boolean) =>
      nodes.findIndex(({ calls }) => calls.some(test));
    const found = [
      holding((each) => each === call),
      holding((each) => side.group(each) === "cause"),
    ];
    return found.find((at) => at !== NONE) ?? 0;
  }, [nodes, call]);
  const asked = useAddress().number("around");
  const around = asked ?? focus;
  const target = asked ?? (call === NONE ? "" : focus);
  const start = (Math.floor(around / (WINDOW / 3)) - 1) * (WINDOW / 3);
  const first = Math.max(Math.min(start, nodes.length - WINDOW), 0);
  const shown = useMemo(
    () => nodes.length && laidOut(side, nodes.slice(first, first + WINDOW)),
    [nodes, first],
  );

  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (!(shown && box.current)) return;
    const { clientWidth, firstElementChild: drawing } = box.current;
    // A little too wide, it is shrunk to fit. Any smaller, it could not be read.
    const zoom = Math.min(Math.max((clientWidth - 2) / shown.width, LEAST_ZOOM), 1);
    (drawing as HTMLElement).style.setProperty("zoom", String(zoom));
  }, [shown]);
  // Only for another place in the graph. The same place in another step stays where it was put.
  useLayoutEffect(() => {
    if (!(shown && box.current)) return;
    const { x, y } = shown.nodes[around - first] ?? shown.nodes[0];
    const { clientWidth, clientHeight, firstElementChild: drawing } = box.current;
    const scale = drawing?.getBoundingClientRect().width ?? shown.width;
    const [left, top] = [x, y].map((at) => (at * scale) / shown.width);
    box.current.scrollTo(left - clientWidth / 2, top - clientHeight / 2);
  }, [side.keys[module ?? NONE], selection.phase, !shown, target]);
  const pick = ({ child, calls }: Placed) =>
    child === NONE
      ? selectCall(number, calls[0])
      : openModule(step, number, child, selection.phase);
  const later = nodes.length - first - WINDOW;
  return (
    <section class="side" aria-label={SIDES[number]}>
      {(isComparison || hasMicro || nodes.length > WINDOW) && (
        <h3>
          {isComparison && SIDES[number]}
          {hasMicro && <small>micro-batch {micro}</small>}
          {first > 0 && (
            <Button press={() => go({ around: Math.max(first - WINDOW / 3, 0) })}>
              {count(first)} earlier
            </Button>
          )}
          {later > 0 && (
            <Button press={() => go({ around: first + WINDOW })}>{count(later)} later</Button>
          )}
        </h3>
      )}
      {shown ? (
        <div class="canvas" ref={box}>
          <div style={pixels({ width: shown.width, height: shown.height })}>
            <svg class="edges" width={shown.width} height={shown.height} aria-hidden="true">
              <marker
                id={`arrow${number}`}
                viewBox="0 0 6 6"
                refX="6"
                refY="3"
                markerWidth="5"
                markerHeight="5"
                orient="auto"
              >
                <path d="M0 0 6 3 0 6Z" />
              </marker>
              {shown.edges.map(({ path, isUnseen }) => (
                <path
                  d={path}
                  class={isUnseen ? "unseen" : ""}
                  marker-end={`url(#arrow${number})`}
                />
              ))}
            </svg>
            {shown.nodes.map((node) => (
              <Node
                side={side}
                node={node}
                isChosen={node.calls.includes(call)}
                pick={() => pick(node)}
              />
            ))}
          </div>
        </div>
      ) : (
        <Empty>
          {module === undefined
            ? "It has no counterpart of this module."
            : `Nothing was recorded here in ${selection.phase}${hasMicro ? ` of micro-batch ${micro}` : ""}.`}
        </Empty>
      )}
    </section>
  );
}

function Node(props: { side: Side; node: Placed; isChosen: boolean; pick: () => void }) {
  const { side, node } = props;
  const { child, group, x, y } = node;
  const result = resultOf(side, node);
  const level = side.calls.level[result];
  const own = EDGES[side.kind(result)] ?? side.name(result).replace(AFFIXES, "");
  const name = child === NONE ? own : side.shortName(child);
  const shape = side.calls.shapes[side.calls.shape[result]];
  const detail =
    child === NONE
      ? shape.slice(shape.indexOf("[")).replaceAll(" ", "")
      : side.calls.modules[child].type;
  return (
    <button
      type="button"
      class={`node ${group} ${child === NONE ? "" : "module"}`}
      style={pixels({ left: x - WIDTH / 2, top: y - HEIGHT / 2, width: WIDTH, height: HEIGHT })}
      aria-current={props.isChosen}
      title={`${child === NONE ? side.name(result) : side.path(child)}\n${shape}`}
      onClick={props.pick}
    >
      <Sign group={group} />
      <span class="name">{name}</span>
      <small class="where">{detail}</small>
      <small class="number">{isComparison && typeof level === "number" && scientific(level)}</small>
    </button>
  );
}
