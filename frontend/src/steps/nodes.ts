// The inside of one module as a graph: its own calls, and a node for each visit to a child.
import { drawn, type Edge } from "./layout";
import { type Group, isComparison, NONE, noCounts, PHASES, type Side, summedUp } from "./model";
import { isInMicro } from "./selection";

export interface FlowNode {
  calls: number[];
  child: number; // NONE for a call of the module itself
}

export interface Placed extends FlowNode {
  x: number;
  y: number;
  group: Group;
}

const STORED = new Set(["parameter", "buffer", "gradient", "state"]);
const ENTRIES = new Set(["enter", "boundary_gradient"]);

// The graph shows one micro-batch: the call's, the wanted one, or the first that the module is in.
export function microFor(side: Side, module: number, phase: string, call: number, wanted: number) {
  const { micro, module: owners } = side.calls;
  if (call !== NONE && micro[call] !== NONE) return micro[call];
  if (side.microBatches.includes(wanted)) return wanted;
  const inside = side.inside(module);
  const first = side.shownIn(phase).find((each) => micro[each] !== NONE && inside(owners[each]));
  return first === undefined ? NONE : micro[first];
}

// Views and copies are left out, but for the `chosen` call.
export function nodesIn(
  side: Side,
  module: number,
  phase: string,
  micro: number,
  chosen: number,
): FlowNode[] {
  const { calls } = side;
  const childOf = new Int32Array(calls.modules.length).fill(NONE);
  calls.modules.forEach(({ parent }, at) => {
    childOf[at] = parent === module ? at : (childOf[parent] ?? NONE);
  });
  const nodes: FlowNode[] = [];
  const visits = new Map<number, FlowNode>();
  const stored: number[] = [];
  const shown = side.shownIn(phase);
  const isAdded =
    chosen !== NONE && side.group(chosen) === "hidden" && side.phase(chosen) === phase;
  for (const call of isAdded ? [...shown, chosen].sort((a, b) => a - b) : shown) {
    const owner = calls.module[call];
    const child = owner === NONE ? NONE : childOf[owner];
    if ((owner !== module && child === NONE) || !isInMicro(calls.micro[call], micro)) continue;
    const latest = nodes[nodes.length - 1];
    if (child === NONE) {
      nodes.push({ calls: [call], child });
    } else if (STORED.has(side.kind(call))) {
      stored.push(call);
    } else if (latest?.child === child && !(owner === child && side.kind(call) === "enter")) {
      latest.calls.push(call);
    } else {
      nodes.push({ calls: [call], child });
      // In backward, an earlier visit may be a checkpoint's repeat of forward.
      if (!visits.has(child) || phase === "backward") visits.set(child, nodes[nodes.length - 1]);
    }
  }
  // Weights and gradients are listed apart from the calls, but belong to the same node.
  for (const call of stored) {
    const child = childOf[calls.module[call]];
    if (!visits.has(child)) visits.set(child, nodes[nodes.push({ calls: [], child }) - 1]);
    visits.get(child)?.calls.push(call);
  }
  return nodes;
}

export const resultOf = (side: Side, { calls }: FlowNode) =>
  calls.findLast((call) => side.kind(call) === "exit") ?? calls[calls.length - 1];

// The call that is selected for a node as a whole.
export const standingFor = (side: Side, node: FlowNode) =>
  node.calls.find((call) => side.group(call) === "cause") ?? resultOf(side, node);

function groupOf(side: Side, { calls, child }: FlowNode): Group {
  if (child === NONE) return side.group(calls[0]);
  const counts = noCounts();
  for (const call of calls) counts[side.group(call)]++;
  const group = summedUp(counts);
  return group === "agrees" && side.moduleGroup(child) === "unchecked" ? "unchecked" : group;
}

export function laidOut(side: Side, nodes: FlowNode[]) {
  const edges: Edge[] = [];
  const nodeOf = new Map<number, number>();
  nodes.forEach(({ calls }, at) => {
    for (const call of calls) nodeOf.set(call, at);
  });
  const entries = new Map<number, number>(); // for calls outside: the node that their values enter by
  const isStored = ({ calls, child }: FlowNode) =>
    child === NONE && STORED.has(side.kind(calls[0]));
  nodes.forEach((node, at) => {
    const makers = node.calls.flatMap((call) => side.calls.reads[call]);
    const sources = new Set(makers.map((call) => nodeOf.get(call) ?? entries.get(call) ?? at));
    sources.delete(at);
    for (const from of sources) edges.push({ from, to: at });
    if (node.child === NONE && ENTRIES.has(side.kind(node.calls[0]))) {
      for (const call of makers) entries.set(call, at);
    }
    // What nothing is seen to feed still stands in the order of execution.
    const isBeside =
      at < 3 && side.calls.phase[node.calls[0]] <= 2 && nodes.slice(0, at).every(isStored);
    if (at && !sources.size && !isBeside) edges.push({ from: at - 1, to: at, isUnseen: true });
  });
  // Where every operator was recorded, what none of them feeds is made from nothing.
  const isOrderShown = !side.calls.hasEveryOperator && side.phase(nodes[0].calls[0]) === PHASES[0];
  const { centres, paths, ...size } = drawn(nodes.length, edges, isComparison ? 2 : 3);
  return {
    ...size,
    nodes: nodes.map(
      (node, at): Placed => ({ ...node, ...centres[at], group: groupOf(side, node) }),
    ),
    edges: edges
      .map(({ isUnseen }, at) => ({ path: paths[at], isUnseen }))
      .filter(({ isUnseen }) => !isUnseen || isOrderShown),
  };
}
