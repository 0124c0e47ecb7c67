// How many calls have each sign. Those that a verdict counts stand apart from the others.
import { useMemo } from "preact/hooks";
import { count } from "../format";
import { index, isComparison, NONE, noCounts, type Side, type Step } from "./model";
import { GROUPS, Sign, WORDS } from "./Sign";

const NOUNS: Record<string, string> = {
  operator: "operators",
  exit: "module outputs",
  saved: "saved values",
};

export const countedNoun = (side: Side) => NOUNS[side.calls.countedKind];

export function Tally({ side, module }: { side: Side; module: number }) {
  const own = useMemo(() => {
    const inside = side.inside(module);
    const counts = noCounts();
    for (const call of side.calls.counted) if (inside(side.home(call))) counts[side.group(call)]++;
    return counts;
  }, [side, module]);
  const all = side.countsOf(module);
  const rows = GROUPS.filter((group) => all[group]);
  const sum = (counts: typeof all) => rows.reduce((total, group) => total + counts[group], 0);
  const cells = (first: number, both: number) =>
    [first, both - first].map((number) => <td class="number">{count(number)}</td>);
  return (
    <table class="tally" aria-label="Counts">
      <thead>
        <tr>
          <td />
          <th class="number">{countedNoun(side)}</th>
          <th class="number">other calls</th>
        </tr>
      </thead>
      <tbody>
        {rows.map((group) => (
          <tr>
            <th scope="row">
              <Sign group={group} /> {WORDS[group]}
            </th>
            {cells(own[group], all[group])}
          </tr>
        ))}
        <tr>
          <th scope="row">in all</th>
          {cells(sum(own), sum(all))}
        </tr>
      </tbody>
    </table>
  );
}

// The verdict's counts, and how those of the open step relate to them.
export function Coverage({ step }: { step?: Step }) {
  if (!step || index.question === "ranks") return <p class="quiet">{index.coverage}</p>;
  const [side] = step.sides;
  const isByToken = step.isRebatched || (!isComparison && index.question === "compare");
  const sentences = [
    `The verdict counts ${countedNoun(side)}, over all the steps and ranks that it has read.`,
    "The page also shows other calls, such as modules' inputs, weights and gradients.",
    "Neither counts views and copies.",
    isByToken &&
      "Where the batches differ, no operator of the forward or backward pass is compared. Modules' " +
        "inputs and outputs and the summed gradients are, and the verdict gives their number apart. " +
        "It leaves out the weights, which are among the other calls here.",
    isComparison &&
      "A paired call that returns no tensor, or could not be judged, is compared for the verdict " +
        "and not compared here.",
    isComparison &&
      index.culprits.length &&
      "Later differences are calls of both kinds that are traced to the first cause. Victims are " +
        "all calls behind any cause that differ by more than rounding.",
  ];
  return (
    <details class="coverage quiet">
      <summary>
        {index.coverage}{" "}
        <span>
          This step has {count(side.calls.counted.length)}{" "}
          {isByToken ? countedNoun(side) : "such calls"}.
        </span>
      </summary>
      <div class="card">
        {" "}
        <p>{sentences.filter(Boolean).join(" ")}</p>
        <Tally side={side} module={NONE} />
      </div>{" "}
    </details>
  );
}
