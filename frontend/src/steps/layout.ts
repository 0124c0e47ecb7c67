// Where a graph's nodes and edges lie. Nodes are numbered in the order of execution.
import { graphlib, layout } from "@dagrejs/dagre";

export interface Edge {
  from: number;
  to: number;
  isUnseen?: boolean;
}

type Point = { x: number; y: number };
type Drawing = { width: number; height: number; centres: Point[]; paths: string[] };

export const [WIDTH, HEIGHT] = [148, 40];
const [MARGIN, GAP, LANE, BEND] = [12, 22, 10, 6];

// Attention's branches, side by side, are several times as wide as the space for them.
export function drawn(length: number, edges: Edge[], mostAbreast: number): Drawing {
  if (edges.every(({ from, to }) => to === from + 1) && edges.length === length - 1)
    return column(length, edges);
  const [depths, abreast] = [Array<number>(length).fill(0), Array<number>(length + 1).fill(0)];
  for (const { from, to } of edges) depths[to] = Math.max(depths[to], depths[from] + 1);
  for (const depth of depths) abreast[depth]++;
  const free = Math.max(...abreast) <= mostAbreast && layered(length, edges);
  return free && free.width <= (mostAbreast + 1) * WIDTH ? free : column(length, edges);
}

function layered(length: number, edges: Edge[]): Drawing {
  const graph = new graphlib.Graph();
  graph.setGraph({ nodesep: 14, edgesep: LANE, ranksep: GAP, marginx: MARGIN, marginy: MARGIN });
  const names = Array.from({ length }, (_, at) => String(at));
  for (const name of names) graph.setNode(name, { width: WIDTH, height: HEIGHT });
  for (const { from, to } of edges) graph.setEdge(names[from], names[to], {});
  layout(graph);
  return {
    width: graph.graph().width as number,
    height: graph.graph().height as number,
    centres: names.map((name) => ({ x: graph.node(name).x, y: graph.node(name).y })),
    paths: edges.map(({ from, to }) => curve(graph.edge(names[from], names[to]).points)),
  };
}

function curve(points: Point[]): string {
  const bends = points.slice(1, -1).map(({ x, y }, at) => {
    const next = points[at + 2];
    return `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}`;
  });
  return `M${points[0].x} ${points[0].y}${bends.join("")}L${points.at(-1)?.x} ${points.at(-1)?.y}`;
}

// A node's edges to others than the next share a lane. Lanes lie left and right in turn.
function column(length: number, edges: Edge[]): Drawing {
  const takenUntil: number[] = [];
  const lanes = Array.from({ length }, (_, node) => {
    const ends = edges
      .filter(({ from, to }) => from === node && to !== node + 1)
      .map(({ to }) => to);
    if (!ends.length) return 0;
    const lane = [...takenUntil, 0].findIndex((until) => until <= Math.min(node, ...ends));
    takenUntil[lane] = Math.max(node, ...ends);
    return lane;
  });
  const x = MARGIN + WIDTH / 2 + LANE * (Math.ceil(takenUntil.length / 2) + 1);
  const y = (node: number) => MARGIN + HEIGHT / 2 + node * (HEIGHT + GAP);
  const path = ({ from, to }: Edge) => {
    if (to === from + 1) return `M${x} ${y(from) + HEIGHT / 2}v${GAP}`;
    const outwards = lanes[from] % 2 ? 1 : -1;
    const side = x + (outwards * WIDTH) / 2;
    const lane = side + outwards * LANE * ((lanes[from] >> 1) + 2);
    // It leaves below a node's middle and arrives above it, so that the two do not meet.
    const [start, end] = [y(from) + HEIGHT / 4, y(to) - HEIGHT / 4];
    const [across, down] = [outwards * BEND, Math.sign(to - from) * BEND];
    const leaving = `M${side} ${start}H${lane - across}q${across} 0 ${across} ${down}`;
    return `${leaving}V${end - down}q0 ${down} ${-across} ${down}H${side}`;
  };
  return {
    width: 2 * x,
    height: y(length - 1) + HEIGHT / 2 + MARGIN,
    centres: lanes.map((_, node) => ({ x, y: y(node) })),
    paths: edges.map(path),
  };
}
