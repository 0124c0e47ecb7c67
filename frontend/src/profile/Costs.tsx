import { useMemo } from "preact/hooks";
import { go, useAddress } from "../address";
import { duration, extent, percent, rate } from "../format";
import { Card, Key, Tabs } from "../parts/frame";
import { type Cost, PLACES, type Place, type Profile } from "./model";
import { Name } from "./Name";

const OPEN_SHARE = 0.1; // of the largest, from which a module starts unfolded
const SUMMED = ["time_us", "forward_us", "backward_us", "idle_us", "flop"] as const;
const ZERO = { time_us: 0, forward_us: 0, backward_us: 0, idle_us: 0, flop: 0 };

interface Node extends Cost {
  id: number;
  path: string;
  depth: number;
  own_us: number;
  children: Node[];
}

const length = (cost: Cost) => cost.time_us + cost.idle_us;

// The roots. A node's cost includes its children's, which a listed cost does not.
function nested(costs: Cost[], isTree: boolean): Node[] {
  const roots: Node[] = [];
  const nodes = new Map<string, Node>();
  for (const cost of costs) {
    let [siblings, path] = [roots, ""];
    for (const [depth, part] of (isTree ? cost.name.split(/(?=[/.])/) : [cost.name]).entries()) {
      path += part;
      let node = nodes.get(path);
      if (!node) {
        const name = depth ? part.slice(1) : part;
        node = { ...ZERO, id: nodes.size, name, path, depth, own_us: 0, children: [] };
        nodes.set(path, node);
        siblings.push(node);
      }
      for (const key of SUMMED) node[key] += cost[key];
      if (path === cost.name) node.own_us += cost.time_us;
      siblings = node.children;
    }
  }
  return roots;
}

export function Costs({ profile }: { profile: Profile }) {
  const address = useAddress();
  const places = (Object.keys(PLACES) as Place[]).filter((each) => profile[each].length);
  const place = places.find((each) => each === address.text("costs")) ?? places[0];
  const isTree = place === "layers" || place === "modules";
  const roots = useMemo(() => (place ? nested(profile[place], isTree) : []), [profile, place]);
  if (!place) return null;
  const step = profile.step.time_us || roots.reduce((sum, root) => sum + length(root), 0);
  const longest = extent(roots.map(length))[1] || 1;
  const flipped = address.text(`flipped-${place}`)?.split(".").map(Number) ?? [];
  const isOpen = (node: Node) => length(node) >= OPEN_SHARE * longest !== flipped.includes(node.id);
  const flip = ({ id }: Node) => {
    const ids = flipped.includes(id) ? flipped.filter((each) => each !== id) : [...flipped, id];
    go({ [`flipped-${place}`]: ids.join(".") || null }, true);
  };
  const shown = (nodes: Node[]): Node[] =>
    nodes
      .toSorted((a, b) => length(b) - length(a))
      .flatMap((node) => [node, ...(isOpen(node) ? shown(node.children) : [])]);
  const [hasIdle, hasFlops] = (["idle_us", "flop"] as const).map((key) =>
    roots.some((root) => root[key]),
  );
  const time = (microseconds: number) => (
    <td class="number">{microseconds ? duration(microseconds) : ""}</td>
  );
  const tools = (
    <>
      <Key colour="forward_us">forward</Key>
      <Key colour="backward_us">backward</Key>
      {hasIdle && <Key colour="idle_us">idle</Key>}
      <Tabs
        names={places.map((each) => PLACES[each])}
        chosen={PLACES[place]}
        pick={(name) => go({ costs: places.find((e) => PLACES[e] === name) ?? null })}
      />
    </>
  );
  return (
    <Card title="What computes in a step" tools={tools} class="wide costs">
      <div class="scrolls" key={place}>
        <table>
          <thead>
            <tr>
              <th>name</th>
              <th class="number">{isTree ? "with children" : "time"}</th>
              <th class="number">of a step</th>
              {isTree && <th class="number">own</th>}
              <th class="number" title="All that is not backward">
                forward
              </th>
              <th class="number">backward</th>
              {hasIdle && <th class="number">idle</th>}
              {hasFlops && <th class="number">TFLOP/s</th>}
              <th />
            </tr>
          </thead>
          <tbody>
            {shown(roots).map((node) => (
              <tr key={node.id}>
                {isTree ? (
                  <td class="long twig" title={node.path} style={{ "--depth": node.depth }}>
                    {node.children.length ? (
                      <button
                        type="button"
                        class="bare"
                        aria-expanded={isOpen(node)}
                        onClick={() => flip(node)}
                      >
                        {node.name}
                      </button>
                    ) : (
                      node.name
                    )}
                  </td>
                ) : (
                  <Name text={node.name} isPath={place === "sources"} />
                )}
                {time(node.time_us)}
                <td class="number">{node.time_us ? percent(node.time_us / step) : ""}</td>
                {isTree && time(node.own_us)}
                {time(node.forward_us)}
                {time(node.backward_us)}
                {hasIdle && time(node.idle_us)}
                {hasFlops && <td class="number">{rate(node.flop / node.time_us / 1e6)}</td>}
                <td class="share">
                  <span class="track">
                    {(["forward_us", "backward_us", "idle_us"] as const).map((key) => (
                      <b class={key} style={{ width: `${(100 * node[key]) / longest}%` }} />
                    ))}
                  </span>
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {(isTree || hasIdle) && (
        <p class="quiet">
          {isTree &&
            "A module's figures include its children's, except under own. The terminal and --json list each without. "}
          {hasIdle && "Idle is the part of a step's idle time in which the host was here."}
        </p>
      )}
    </Card>
  );
}
